#pragma once

#include "index/text.h"

namespace agspec {

enum class IndexKind { kSuffixAutomaton, kSuffixTree, kHashChains };

// A match is the longest suffix of a context, up to kMaxMatch tokens, that occurs with a token after it.
struct Match {
  uint32_t len = 0;
  uint32_t node = 0;  // The node is valid only in the index that found it, until that index grows.
};

// An index refers to documents that its owner holds and only ever appends to.
class Index {
 public:
  virtual ~Index() = default;

  // Indexes the last token of `document`. Call it once per token; documents may grow in any order.
  virtual void extend(const Documents& documents, uint32_t document) = 0;

  virtual size_t bytes() const = 0;
};

// A suffix index finds a context's longest match exactly, and the places where that match occurs.
class SuffixIndex : public Index {
 public:
  // May return an empty match in place of one shorter than `min_len`, which saves a search.
  virtual Match match(const Documents& documents, Tokens context, uint32_t min_len) const = 0;

  // Works like `match` for a context that ends with the whole of `document`, where an index may know a short cut.
  virtual Match match_own(const Documents& documents, Tokens context, uint32_t /* document */) const {
    return match(documents, context, 1);
  }

  // Appends up to kMaxOccurrences places where the match has a continuation, in no particular order.
  virtual void find(const Documents& documents, Match match, std::vector<Occurrence>& found) const = 0;
};

}  // namespace agspec
