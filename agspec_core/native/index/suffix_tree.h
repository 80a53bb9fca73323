#pragma once

#include "index/edge_table.h"
#include "index/index.h"

namespace agspec {

// This suffix tree holds the reversed documents, cut off at kMaxMatch. Appending a token adds exactly one suffix to a
// reversed document, so documents can grow in any order, and a lookup is one walk from the root.
class SuffixTree final : public SuffixIndex {
 public:
  SuffixTree() { nodes_.append({}); }

  void extend(const Documents& documents, uint32_t document) override;
  Match match(const Documents& documents, Tokens context, uint32_t min_len) const override;
  void find(const Documents& documents, Match match, std::vector<Occurrence>& found) const override;
  size_t bytes() const override { return nodes_.bytes() + entries_.bytes() + edges_.bytes(); }

 private:
  struct Node {
    uint32_t depth = 0;
    uint32_t witness = kNone;  // The text before this entry, which is at or below the node, spells the node's path.
    uint32_t entries = kNone;  // This heads the list of entries whose context ends exactly here, the latest first.
    Edges edges = {};
  };
  struct Entry {
    Occurrence at;
    uint32_t next;
  };
  struct Descent {
    uint32_t parent;
    uint32_t node;  // This is the first node on the path that is at least `len` deep.
    uint32_t len;   // The tree holds this many tokens of the context.
  };
  static constexpr uint32_t kRoot = 0;

  Descent descend(const Documents& documents, Tokens context) const;
  Tokens path(const Documents& documents, uint32_t node) const;
  // Adds the occurrences under `node` to `found`. Returns false if it stopped because `found` reached `limit`.
  bool collect(uint32_t node, size_t limit, std::vector<Occurrence>& found) const;

  FlatArray<Node> nodes_;
  FlatArray<Entry> entries_;
  EdgeTable edges_;
};

}  // namespace agspec
