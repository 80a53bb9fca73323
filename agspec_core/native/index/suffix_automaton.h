#pragma once

#include "index/edge_table.h"
#include "index/index.h"

namespace agspec {

// This online suffix automaton holds many documents in flat arrays. The suffix links form a tree in
// which the occurrences of a state's strings are the prefix states at or below it.
class SuffixAutomaton final : public SuffixIndex {
 public:
  SuffixAutomaton() { states_.append({}); }

  void extend(const Documents& documents, uint32_t document) override;
  Match match(const Documents& documents, Tokens context, uint32_t min_len) const override;
  // This is a faster `match` for a context that ends with all of `document`, as a running request's does.
  Match match_own(const Documents& documents, Tokens context, uint32_t document) const override;
  void find(const Documents& documents, Match match, std::vector<Occurrence>& found) const override;
  size_t bytes() const override { return states_.bytes() + edges_.bytes() + tips_.bytes(); }

 private:
  struct State {
    uint32_t len = 0;           // The state's longest string has this length.
    uint32_t document = kNone;  // A prefix state stands for this document's first `len` tokens. Others have kNone.
    Edges edges = {};
    uint32_t link = kNone;
    uint32_t child = kNone;  // The states that link here form a doubly linked list.
    uint32_t next = kNone;
    uint32_t previous = kNone;
  };
  static constexpr uint32_t kRoot = 0;

  uint32_t follow(uint32_t state, Token token) const { return edges_.find(states_[state].edges, token); }
  Match shortened(Match match) const { return {states_[states_[match.node].link].len, states_[match.node].link}; }
  // Returns the state whose longest string is that of `state` plus `token`, and splits one off if there is none yet.
  uint32_t exact_target(uint32_t state, Token token);
  Match match_within(Tokens window) const;
  // Shortens a match until some token follows it.
  Match continued(Match match) const;
  void attach(uint32_t state, uint32_t parent);
  void detach(uint32_t state);

  FlatArray<State> states_;
  EdgeTable edges_;
  FlatArray<uint32_t> tips_;  // Each document's tip is the state whose longest string is the whole document.
};

}  // namespace agspec
