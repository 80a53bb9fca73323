#include "policy/paper_policy.h"

#include <cmath>
#include <tuple>

namespace agspec {
namespace {

constexpr size_t kGroupLen = 3;

// A candidate is one occurrence of the match.
struct Candidate {
  Tokens continuation;
  std::tuple<uint64_t, uint32_t, uint32_t> place;  // A lower place is earlier.
  uint32_t form;
};

// Returns the latest occurrence in the largest group that agrees on the next kGroupLen tokens. Between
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
  uint32_t best_size = 0;
  uint32_t size = 0;
  for (size_t i = 0; i < votes.size(); ++i) {
    size = i > 0 && votes[i].first == votes[i - 1].first ? size + 1 : 1;
    if (size > best_size || (size == best_size && votes[i].second->place > best->place)) {
      best = votes[i].second;
      best_size = size;
    }
  }
  return *best;
}

}  // namespace

PaperPolicy::PaperPolicy(Settings settings, std::shared_ptr<const GlobalCorpus> global)
    : Policy(settings.cap, settings.first_scale), settings_(settings), global_(std::move(global)) {}

void PaperPolicy::check(const LiveText& live_text) const {
  if (live_text.index_kind == IndexKind::kHashChains)
    throw std::invalid_argument("the paper's policy needs a suffix index");
}

uint32_t PaperPolicy::wanted_len(const Role& role, uint32_t match_len) {
  std::lock_guard lock(mutex_);
  return static_cast<uint32_t>(std::clamp<double>(std::floor(role.scale * match_len + 0.5), 1, role.cap));
}

void PaperPolicy::propose(const LiveText& live_text, const DraftQuery& query, Draft& draft) {
  auto [context, document, role, max_len, price, proposal, is_hurried, member] = query;
  draft.clear();
  if (max_len == 0) return;

  if (settings_.max_match < kMaxMatch) {
    context = last(context, settings_.max_match);
    document = kNone;
  }
  const LiveCorpus& session_corpus = live_text.session_corpus;
  Match live;  // This is the longest match in the session's own text and files, as opposed to the global corpus.
  if (settings_.use_session)
    live = document == kNone ? session_corpus.match(context, 1) : session_corpus.match_own(context, document);
  Corpus corpus = kSessionCorpus;
  if (Match match = live_text.workspace.pieces().match(context, live.len + 1); match.len > live.len) {
    live = match;
    corpus = kWorkspaceCorpus;
  }
  if (live.len < settings_.min_match) live = {};

  thread_local std::vector<Candidate> candidates;
  thread_local std::vector<uint32_t> offsets;
  thread_local std::vector<Occurrence> found;
  candidates.clear();
  offsets.clear();
  found.clear();
  uint32_t match_len = 0;
  if (global_)
    match_len = global_->find(context, live.len ? live.len + settings_.margin : settings_.min_match, offsets);
  if (!offsets.empty()) {
    corpus = kGlobalCorpus;
    for (uint32_t offset : offsets) candidates.push_back({global_->continuation(offset, kGroupLen), {0, 0, offset}, 0});
  } else if (live.len > 0) {
    match_len = live.len;
    const LiveCorpus& source = corpus == kSessionCorpus ? session_corpus : live_text.workspace.pieces();
    source.find(live, found);
    for (Occurrence at : found) {
      const Workspace::Home* home = corpus == kSessionCorpus ? nullptr : &live_text.workspace.home(at.document);
      if (home && home->status == DocumentStatus::kDeleted) continue;
      uint64_t rank = home ? home->rank : 0;
      candidates.push_back(
          {source.continuation(at), {rank, at.document, at.offset}, source.document(at.document).form});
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

void PaperPolicy::learn(LiveText&, Role& role, const Draft& draft, const Verification& verification) {
  // The scale is the draft length per matched token for one role, such as an agent's editor. A step says nothing about
  // the scale if it ended the reply, or accepted all of a draft that a limit had cut short.
  bool rejected = verification.accepted < verification.verified;
  bool cut_short = verification.verified < draft.wanted_len || draft.wanted_len == role.cap;
  if (verification.verified == 0 || verification.finished || (!rejected && cut_short)) return;
  std::lock_guard lock(mutex_);
  role.scale = std::max(kMinScale, role.scale + settings_.rate * (1 - settings_.break_even - rejected));
}

}  // namespace agspec
