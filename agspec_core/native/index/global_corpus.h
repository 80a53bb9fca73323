#pragma once

#include <atomic>

#include "index/text.h"

namespace agspec {

// Searches a frozen text by a suffix array of its reverse, in memory that the caller keeps alive. The memory comes from
// a file, and a damaged file gives wrong drafts but never a wild read. The class is thread-safe.
class GlobalCorpus {
 public:
  // `text` has the separator kNone before and after each document. `order` has the offsets that lie inside a
  // document, sorted by the text before them, read backwards.
  GlobalCorpus(Tokens text, std::span<const uint32_t> order) : text_(text), order_(order) {}

  // Returns the length of the longest suffix of `context` in the text. If that is at least `min_len`, also appends the
  // offsets of up to kMaxOccurrences of its continuations, spread evenly over all of them.
  uint32_t find(Tokens context, uint32_t min_len, std::vector<uint32_t>& offsets) const;

  // Appends the offsets of up to `count` continuations: those of the longest match, then of shorter ones.
  void nearest(Tokens context, uint32_t count, std::vector<uint32_t>& offsets) const;

  // Makes all later searches find nothing. Call this when the text's file has changed.
  void abandon() const { is_abandoned_ = true; }

  Tokens text() const { return text_; }

  // Returns at most `max_len` tokens from `offset`, and none past the document's end.
  Tokens continuation(uint32_t offset, uint32_t max_len) const;

 private:
  struct Best {
    size_t rank = 0;  // A rank is an index into `order_`.
    uint32_t len = 0;
  };

  Best search(Tokens context) const;
  Tokens before(size_t rank) const { return first(text_, order_[rank]); }
  size_t run_len(size_t rank, ptrdiff_t direction, Tokens suffix) const;

  Tokens text_;
  std::span<const uint32_t> order_;
  mutable std::atomic<bool> is_abandoned_ = false;
};

}  // namespace agspec
