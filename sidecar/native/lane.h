#pragma once

#include "runtime/batch.h"

namespace agspec {

// Answers an engine's steps on the fast lane, a plain Unix socket whose framing agspec_proto/lane.py defines. Returns
// when the peer has gone, and throws invalid_argument on a malformed frame.
void serve_lane(Batch& batch, int socket);

}  // namespace agspec
