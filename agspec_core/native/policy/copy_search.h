#pragma once

#include "policy/live_text.h"
#include "policy/token_traits.h"

namespace agspec {

// Follows the text whose words a request is copying, whatever signs (punctuation, escapes, white space) the request
// writes between them. Those signs are the copy's spelling, and to respell a text is to index it with them.
class CopySearch {
 public:
  // Both texts are valid while the session's lock is held.
  struct Source {
    Tokens written;             // These are the reply's last tokens.
    Tokens text;                // This is the source's whole document, or empty if there is nothing to respell.
    size_t end = 0;             // The last copied word ends at this offset in `text`.
    bool is_confirmed = false;  // The request has already copied from a respelling of this text.
  };

  // Returns the source of the last tokens in `own_document`, if the index lacks that source in their spelling.
  Source find(const LiveText& live_text, uint32_t own_document, const TokenTraits& traits);

 private:
  // These offsets in the request's document mark where a source was last returned, so that each cause counts once.
  size_t reported_at_ = 0;
  size_t sign_reported_at_ = 0;
};

}  // namespace agspec
