#pragma once

#include "policy/live_text.h"
#include "policy/token_traits.h"

namespace agspec {

// Follows the text whose words a request is copying, whatever signs the request writes between them.
class CopySearch {
 public:
  // Both texts are valid while the session's lock is held.
  struct Source {
    Tokens written;             // The end of the reply.
    Tokens text;                // A whole document. Empty if there is nothing to respell.
    size_t end = 0;             // Just after the last word that was copied.
    bool is_confirmed = false;  // The request has already copied from a respelling of this text.
  };

  // Returns the source of the last tokens in `own_document`, if the index lacks that source in their spelling.
  Source find(const LiveText& live_text, uint32_t own_document, const TokenTraits& traits);

 private:
  // In the request's document: where the copy had got to when it was last returned, so that each cause counts once.
  size_t reported_at_ = 0, sign_reported_at_ = 0;
};

}  // namespace agspec
