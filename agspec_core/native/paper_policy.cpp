#include "paper_policy.h"

#include <cmath>
#include <tuple>

namespace agspec {
namespace {

constexpr size_t kGroupLen = 3;

// The latest occurrence in the largest group that agrees on the next kGroupLen tokens. Between
// groups of one size, the one with the latest occurrence wins.
Occurrence largest_group(const LiveCorpus& corpus, std::span<const Occurrence> occurrences) {
  struct Vote {
    std::array<Token, kGroupLen> next;
    Occurrence at;
  };
  thread_local std::vector<Vote> votes;
  votes.clear();
  for (Occurrence at : occurrences) {
    Vote vote{{kNone, kNone, kNone}, at};
    std::ranges::copy(first(corpus.continuation(at), kGroupLen), vote.next.begin());
    votes.push_back(vote);
  }
  std::ranges::sort(votes, {}, [](const Vote& vote) {
    return std::tuple(vote.next[0], vote.next[1], vote.next[2], vote.at.document, vote.at.offset);
  });

  std::tuple<uint32_t, uint32_t, uint32_t> best{};
  uint32_t size = 0;
  for (size_t i = 0; i < votes.size(); ++i) {
    size = i > 0 && votes[i].next == votes[i - 1].next ? size + 1 : 1;
    best = std::max(best, {size, votes[i].at.document, votes[i].at.offset});
  }
  return {std::get<1>(best), std::get<2>(best)};
}

Occurrence first_in_workspace(const Session& session, std::span<const Occurrence> occurrences) {
  return std::ranges::min(occurrences, {}, [&](Occurrence at) {
    return std::tuple(session.rank(at.document), at.document, at.offset);
  });
}

}  // namespace

PaperPolicy::PaperPolicy(Settings settings) : settings_(settings) {}

Role& PaperPolicy::role(const std::string& name) {
  std::lock_guard lock(mutex_);
  bool has_room = roles_.size() < kMaxRoles || roles_.contains(name);
  return roles_.try_emplace(has_room ? name : "", Role{settings_.cap, settings_.first_scale}).first->second;
}

std::map<std::string, Role> PaperPolicy::roles() {
  std::lock_guard lock(mutex_);
  return roles_;
}

uint32_t PaperPolicy::wanted_len(const Role& role, uint32_t match_len) {
  std::lock_guard lock(mutex_);
  return static_cast<uint32_t>(std::clamp<double>(std::floor(role.scale * match_len + 0.5), 1, role.cap));
}

void PaperPolicy::propose(const Session& session, Tokens context, uint32_t document, const Role& role,
                          uint32_t max_len, Draft& draft) {
  draft.tokens.clear();
  draft.match_len = draft.wanted_len = draft.form = 0;
  draft.corpus = kNoCorpus;
  if (max_len == 0) return;

  const LiveCorpus& history = session.history();
  Match in_session = document == kNone ? history.match(context, 1) : history.match_own(context, document);
  Match in_workspace = session.workspace().match(context, in_session.len + 1);
  bool from_workspace = in_workspace.len > in_session.len;
  Match match = from_workspace ? in_workspace : in_session;
  if (match.len == 0) return;

  const LiveCorpus& corpus = from_workspace ? session.workspace() : session.history();
  thread_local std::vector<Occurrence> found;
  found.clear();
  corpus.find(match, found);
  if (found.empty()) return;
  Occurrence chosen = from_workspace ? first_in_workspace(session, found) : largest_group(corpus, found);

  draft.match_len = match.len;
  draft.wanted_len = wanted_len(role, match.len);
  draft.corpus = from_workspace ? kWorkspaceCorpus : kSessionCorpus;
  draft.form = corpus.document(chosen.document).form;
  Tokens tokens = first(corpus.continuation(chosen), std::min(draft.wanted_len, max_len));
  draft.tokens.assign(tokens.begin(), tokens.end());
}

void PaperPolicy::learn(Role& role, const Draft& draft, uint32_t verified_len, Tokens written, bool finished) {
  Tokens verified = first(draft.tokens, verified_len);
  size_t accepted = std::ranges::mismatch(verified, written).in1 - verified.begin();

  std::lock_guard lock(mutex_);
  Tally& tally = role.tallies[verified.empty() ? kNoCorpus : draft.corpus];
  tally.steps += 1;
  tally.drafted += verified.size();
  tally.accepted += accepted;

  // Censored: a stop token, or a draft accepted whole that the cap or something else had cut short.
  bool rejected = accepted < verified.size();
  bool cut_short = verified.size() < draft.wanted_len || draft.wanted_len == role.cap;
  if (verified.empty() || finished || (!rejected && cut_short)) return;
  role.scale = std::max(kMinScale, role.scale + settings_.rate * (1 - settings_.break_even - rejected));
}

}  // namespace agspec
