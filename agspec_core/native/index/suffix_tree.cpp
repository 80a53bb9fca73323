#include "index/suffix_tree.h"

namespace agspec {

// A position enters the tree only once a token follows it, so every match has a continuation. A document's first
// `lead` tokens are context that another document already holds, so they are never a continuation.
void SuffixTree::extend(const Documents& documents, uint32_t document) {
  Tokens tokens = documents[document].tokens;
  auto offset = static_cast<uint32_t>(tokens.size() - 1);
  if (offset == 0 || offset < documents[document].lead) return;
  Tokens context = last(tokens.first(offset), kMaxMatch);
  uint32_t entry = entries_.append({{document, offset}, kNone});

  auto [parent, node, len] = descend(documents, context);
  if (len < nodes_[node].depth) {
    uint32_t fork = nodes_.append({.depth = len, .witness = nodes_[node].witness});
    edges_.set(nodes_[fork].edges, from_end(path(documents, node), len), node);
    edges_.set(nodes_[parent].edges, from_end(context, nodes_[parent].depth), fork);
    node = fork;
  }
  if (len < context.size()) {
    uint32_t leaf = nodes_.append({.depth = static_cast<uint32_t>(context.size()), .witness = entry});
    edges_.set(nodes_[node].edges, from_end(context, len), leaf);
    node = leaf;
  }
  entries_[entry].next = nodes_[node].entries;
  nodes_[node].entries = entry;
}

Match SuffixTree::match(const Documents& documents, Tokens context, uint32_t) const {
  Descent descent = descend(documents, last(context, kMaxMatch));
  return {descent.len, descent.node};
}

void SuffixTree::find(const Documents&, Match match, std::vector<Occurrence>& found) const {
  collect(match.node, found.size() + kMaxOccurrences, found);
}

SuffixTree::Descent SuffixTree::descend(const Documents& documents, Tokens context) const {
  Descent at{kNone, kRoot, 0};
  while (at.len == nodes_[at.node].depth && at.len < context.size()) {
    uint32_t child = edges_.find(nodes_[at.node].edges, from_end(context, at.len));
    if (child == kNone) break;
    uint32_t len = at.len + 1;
    if (len < nodes_[child].depth) len = common_suffix(path(documents, child), context, len);
    at = {at.node, child, len};
  }
  return at;
}

Tokens SuffixTree::path(const Documents& documents, uint32_t node) const {
  Occurrence at = entries_[nodes_[node].witness].at;
  return Tokens(documents[at.document].tokens).first(at.offset).last(nodes_[node].depth);
}

bool SuffixTree::collect(uint32_t node, size_t limit, std::vector<Occurrence>& found) const {
  for (uint32_t entry = nodes_[node].entries; entry != kNone; entry = entries_[entry].next) {
    found.push_back(entries_[entry].at);
    if (found.size() == limit) return false;
  }
  return edges_.all_targets(nodes_[node].edges, [&](uint32_t child) { return collect(child, limit, found); });
}

}  // namespace agspec
