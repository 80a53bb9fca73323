#include "paper_policy.h"

#include <cmath>
#include <tuple>

namespace agspec {
namespace {

constexpr size_t kGroupLen = 3;

// One occurrence of the match.
struct Candidate {
  Tokens continuation;
  std::tuple<uint64_t, uint32_t, uint32_t> place;  // Lower is earlier.
  uint32_t form;
};

// The latest occurrence in the largest group that agrees on the next kGroupLen tokens. Between
// groups of one size, the one with the latest occurrence wins.
const Candidate& largest_group(std::span<const Candidate> candidates) {
  using Next = std::tuple<Token, Token, Token>;
  thread_local std::vector<std::pair<Next, const Candidate*>> votes;
  votes.clear();
  for (const Candidate& candidate : candidates) {
    auto token = [&](size_t i) { return i < candidate.continuation.size() ? candidate.continuation[i] : kNone; };
    votes.emplace_back(Next{token(0), token(1), token(2)}, &candidate);
  }
  std::ranges::sort(votes, {}, [](const auto& vote) { return std::tie(vote.first, vote.second->place); });

  const Candidate* best = nullptr;
  uint32_t best_size = 0, size = 0;
  for (size_t i = 0; i < votes.size(); ++i) {
    size = i > 0 && votes[i].first == votes[i - 1].first ? size + 1 : 1;
    if (size > best_size || (size == best_size && votes[i].second->place > best->place))
      best = votes[i].second, best_size = size;
  }
  return *best;
}

}  // namespace

PaperPolicy::PaperPolicy(Settings settings, std::shared_ptr<const GlobalCorpus> global)
    : settings_(settings), global_(std::move(global)), shared_cap_(settings.cap) {}

Role& PaperPolicy::role(const std::string& name) {
  std::lock_guard lock(mutex_);
  std::string key = roles_.size() < kMaxRoles || roles_.contains(name) ? name : "";
  return roles_.try_emplace(key, Role{cap_of(key), settings_.first_scale}).first->second;
}

void PaperPolicy::set_caps(uint32_t shared_cap, std::map<std::string, uint32_t> caps) {
  std::lock_guard lock(mutex_);
  shared_cap_ = shared_cap;
  caps_ = std::move(caps);
  for (auto& [name, role] : roles_) role.cap = cap_of(name);
}

void PaperPolicy::set_scale(const std::string& name, double scale) {
  Role& named = role(name);
  std::lock_guard lock(mutex_);
  named.scale = std::max(kMinScale, scale);
}

uint32_t PaperPolicy::cap_of(const std::string& name) const {
  auto entry = caps_.find(name);
  return std::clamp(entry == caps_.end() ? shared_cap_ : entry->second, 1u, settings_.cap);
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

  if (settings_.max_match < kMaxMatch) context = last(context, settings_.max_match), document = kNone;
  const LiveCorpus& history = session.history();
  Match live;
  if (settings_.use_session) live = document == kNone ? history.match(context, 1) : history.match_own(context, document);
  Corpus corpus = kSessionCorpus;
  if (Match match = session.workspace().match(context, live.len + 1); match.len > live.len)
    live = match, corpus = kWorkspaceCorpus;
  if (live.len < settings_.min_match) live = {};

  thread_local std::vector<Candidate> candidates;
  thread_local std::vector<uint32_t> offsets;
  thread_local std::vector<Occurrence> found;
  candidates.clear(), offsets.clear(), found.clear();
  uint32_t match_len = 0;
  if (global_) match_len = global_->find(context, live.len ? live.len + settings_.margin : settings_.min_match, offsets);
  if (!offsets.empty()) {
    corpus = kGlobalCorpus;
    for (uint32_t offset : offsets) candidates.push_back({global_->continuation(offset, kGroupLen), {0, 0, offset}, 0});
  } else if (live.len > 0) {
    match_len = live.len;
    const LiveCorpus& source = corpus == kSessionCorpus ? history : session.workspace();
    source.find(live, found);
    for (Occurrence at : found) {
      uint64_t rank = corpus == kSessionCorpus ? 0 : session.rank(at.document);
      candidates.push_back({source.continuation(at), {rank, at.document, at.offset}, source.document(at.document).form});
    }
  }
  if (candidates.empty()) return;

  bool votes = settings_.vote && corpus != kWorkspaceCorpus;
  const Candidate& chosen =
      votes ? largest_group(candidates) : *std::ranges::min_element(candidates, {}, &Candidate::place);
  draft.match_len = match_len;
  draft.wanted_len = wanted_len(role, match_len);
  draft.corpus = corpus;
  draft.form = chosen.form;
  uint32_t len = std::min(draft.wanted_len, max_len);
  Tokens tokens =
      corpus == kGlobalCorpus ? global_->continuation(std::get<2>(chosen.place), len) : first(chosen.continuation, len);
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
