#pragma once

#include "runtime/batch.h"

namespace agspec {

// Serves the sidecar's end of the fast lane, whose framing agspec_proto/lane.py defines. Returns when the
// peer has gone, and throws invalid_argument on a malformed frame.
void serve_lane(Batch& batch, int socket);

}  // namespace agspec
