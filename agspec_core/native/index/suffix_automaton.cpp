#include "index/suffix_automaton.h"

namespace agspec {

void SuffixAutomaton::extend(const Documents& documents, uint32_t document) {
  while (tips_.size() <= document) tips_.append(kRoot);
  Token token = documents[document].tokens.back();
  uint32_t state = tips_[document];
  uint32_t prefix = states_.append({.len = states_[state].len + 1, .document = document});

  if (follow(state, token) != kNone) {
    // The text so far occurs elsewhere. Its prefix state gets no edges and only marks the place.
    tips_[document] = exact_target(state, token);
    attach(prefix, tips_[document]);
    return;
  }
  for (; state != kNone && follow(state, token) == kNone; state = states_[state].link)
    edges_.set(states_[state].edges, token, prefix);
  attach(prefix, state == kNone ? kRoot : exact_target(state, token));
  tips_[document] = prefix;
}

uint32_t SuffixAutomaton::exact_target(uint32_t state, Token token) {
  uint32_t target = follow(state, token);
  uint32_t len = states_[state].len + 1;
  if (states_[target].len == len) return target;

  uint32_t clone = states_.append({.len = len, .edges = edges_.copy(states_[target].edges)});
  attach(clone, states_[target].link);
  detach(target);
  attach(target, clone);
  for (; state != kNone && follow(state, token) == target; state = states_[state].link)
    edges_.set(states_[state].edges, token, clone);
  return clone;
}

void SuffixAutomaton::attach(uint32_t state, uint32_t parent) {
  uint32_t sibling = states_[parent].child;
  states_[state].link = parent;
  states_[state].next = sibling;
  states_[state].previous = kNone;
  if (sibling != kNone) states_[sibling].previous = state;
  states_[parent].child = state;
}

void SuffixAutomaton::detach(uint32_t state) {
  const State& leaving = states_[state];
  if (leaving.next != kNone) states_[leaving.next].previous = leaving.previous;
  (leaving.previous == kNone ? states_[leaving.link].child : states_[leaving.previous].next) = leaving.next;
}

// Each decoding step finds the CPU's caches cold, so a match costs a memory access per state visited. No cursor is kept
// between steps, since text that other requests and files add would outdate it.
Match SuffixAutomaton::match(const Documents&, Tokens context, uint32_t min_len) const {
  if (min_len > std::min<size_t>(context.size(), kMaxMatch)) return {};
  uint32_t state = kRoot;
  for (Token token : context.last(min_len)) {
    state = follow(state, token);
    if (state == kNone) return {};
  }

  // Most matches are short, so walk a short window first.
  for (uint32_t window = min_len + 4; window < kMaxMatch; window *= 4)
    if (Match found = match_within(last(context, window)); found.len < window) return found;
  return match_within(last(context, kMaxMatch));
}

Match SuffixAutomaton::match_own(const Documents& documents, Tokens context, uint32_t document) const {
  uint32_t tip = document < tips_.size() ? tips_[document] : kRoot;
  Match found = continued({states_[tip].len, tip});
  // `document` is the tail of `context`, so a match of the whole document may go on into the context before it.
  return found.node == tip || found.len > kMaxMatch ? match(documents, context, 1) : found;
}

Match SuffixAutomaton::match_within(Tokens window) const {
  Match found;
  for (Token token : window) {
    uint32_t target;
    while ((target = follow(found.node, token)) == kNone && found.node != kRoot) found = shortened(found);
    if (target != kNone) found = {found.len + 1, target};
  }
  return continued(found);
}

Match SuffixAutomaton::continued(Match match) const {
  while (match.node != kRoot && states_[match.node].edges.empty()) match = shortened(match);
  return match;
}

void SuffixAutomaton::find(const Documents& documents, Match match, std::vector<Occurrence>& found) const {
  uint32_t top = match.node;
  // A document's end and its lead (context that another document holds) yield nothing, so visits have their own bound.
  size_t limit = found.size() + kMaxOccurrences;
  uint32_t state = top;
  for (uint32_t visits = 0; visits < 16 * kMaxOccurrences && found.size() < limit; ++visits) {
    const State& here = states_[state];
    if (here.next != kNone) __builtin_prefetch(&states_[here.next]);
    if (here.document != kNone) {
      const Document& document = documents[here.document];
      if (here.len >= document.lead && here.len < document.tokens.size()) {
        __builtin_prefetch(&document.tokens[here.len]);  // The caller reads it next.
        found.push_back({here.document, here.len});
      }
    }
    if (here.child != kNone) {
      state = here.child;
      continue;
    }
    while (state != top && states_[state].next == kNone) state = states_[state].link;
    if (state == top) return;
    state = states_[state].next;
  }
}

}  // namespace agspec
