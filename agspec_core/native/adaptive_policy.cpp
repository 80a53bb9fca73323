#include "adaptive_policy.h"

#include <bit>

#include "voters.h"

namespace agspec {
namespace {

constexpr double kMeanRate = 0.001;
constexpr float kTokenRate = 0.15f;
constexpr uint32_t kTrustedMatch = 16;  // While a match this long goes on, no new voters are sought.
constexpr uint32_t kAnchorMatch = 4;    // A match this long marks the place being copied from.
constexpr uint32_t kAnchorPatience = 48;
constexpr size_t kRivals = 4;

// One position of a draft, kept until its token is known.
struct Poll {
  size_t ballots_end;
  Token token;
  Token previous;
  VoteModel::Winner winner;
  Place leader;  // Of the heaviest voter for `token`.
  uint32_t leader_len;
  std::array<Place, kRivals> rivals;  // The heaviest voters for the leading tokens.
};

// The place last copied from, moved on by every token written since.
struct Anchor {
  Place place;
  uint32_t drift = 0;  // Tokens since it last agreed.

  void follow(const Poll& poll, Token written) {
    if (written == poll.token && poll.leader_len >= kAnchorMatch)
      place = poll.leader, drift = 0;
    else if (++drift > kAnchorPatience)
      place = {};
    ++place.offset;
  }
};

struct Trail final : Notes {
  std::vector<VoteModel::Ballot> ballots;
  std::vector<Poll> polls;
  Anchor anchor;
  std::array<Place, kRivals> skippers;  // Past the last token, which may have replaced one of theirs.
  uint32_t outcomes = 0;                // Bit k: whether the vote k tokens back was right.
};

uint8_t log_bucket(uint32_t value, uint32_t top) { return std::min<uint32_t>(std::bit_width(value), top); }

// 0 to 15, finest where matches are short.
uint8_t len_bucket(uint32_t len) {
  constexpr std::array<uint32_t, 15> kStarts = {1, 2, 3, 4, 5, 6, 8, 10, 13, 17, 24, 36, 56, 100, 200};
  static constexpr auto kBuckets = [&] {
    std::array<uint8_t, kMaxMatch + 1> buckets{};
    for (uint32_t each = 0; each <= kMaxMatch; ++each)
      for (uint32_t start : kStarts) buckets[each] += each >= start;
    return buckets;
  }();
  return kBuckets[len];
}

uint8_t odds_bucket(float log_odds) { return static_cast<uint8_t>(std::clamp(log_odds * 1.5f + 6, 0.f, 15.f)); }

// Agreement beyond the exact match, 0 to 5.
uint8_t extra_agreement(const Voter& voter) {
  return log_bucket(voter.match_len < 32 ? std::popcount(voter.agreement >> voter.match_len) : 0, 5);
}

// Which of the three tokens before the first mismatch agree again.
uint8_t near_agreement(const Voter& voter) {
  return voter.match_len < 24 ? voter.agreement >> (voter.match_len + 1) & 7 : 0;
}

// 0 to 6: unrelated; in step with the anchor; a little or far before it; a little, some way or far after it.
uint8_t relation(const Voter& voter, const Anchor& anchor) {
  if (voter.place.corpus != anchor.place.corpus || voter.place.document != anchor.place.document) return 0;
  int64_t ahead = int64_t{voter.place.offset} - anchor.place.offset;
  if (ahead == 0) return 1;
  if (ahead < 0) return ahead >= -int64_t{anchor.drift} - 1 ? 2 : ahead > -200 ? 3 : 0;
  return ahead <= 8 ? 4 : ahead <= 40 ? 5 : ahead <= 300 ? 6 : 0;
}

size_t slot_of(uint64_t key) { return static_cast<size_t>(key * 0x9E3779B97F4A7C15 >> 32) % Session::Learned::kSlots; }

// 0 to 15: how long ago the model last wrote the token in this session.
uint8_t staleness(const Session& session, Token token) {
  uint32_t written_at = session.learned.written_at[slot_of(token)];
  return written_at ? log_bucket(session.learned.written_count - written_at, 14) : 15;
}

VoteModel::Ballot ballot_of(const Session& session, const Voter& voter, const Anchor& anchor) {
  uint8_t len = len_bucket(voter.match_len);
  auto pair = [](uint32_t group, uint8_t sixteen) { return static_cast<uint8_t>(group * 16 + sixteen); };
  uint8_t rank = voter.source == kGlobal ? 6 : log_bucket(voter.rank, 5);
  return {voter.next(),
          {pair(voter.source, len), pair(voter.source, log_bucket(voter.age / 2, 15)), pair(rank, len),
           pair(extra_agreement(voter), len), pair(relation(voter, anchor), len),
           pair(len / 2, staleness(session, voter.next())), pair(rank, log_bucket(voter.age / 2, 15)),
           pair(near_agreement(voter), len)}};
}

// Weights keyed by token could carry one session's text to another, so each session has its own.
std::array<size_t, 3> token_slots(Token previous, Token token) {
  return {slot_of(token), slot_of(uint64_t{1} << 31 | previous), slot_of((uint64_t{previous} + 1) << 32 | token)};
}

float token_bias(const Session& session, const Poll& poll) {
  float bias = 0;
  for (size_t slot : token_slots(poll.previous, poll.token)) bias += session.learned.token_weights[slot];
  return bias;
}

struct Tallied {
  Token token;
  float weight;
  uint32_t voters, sources;
  const Voter* leader;
  float leader_weight;
  uint32_t longest;
};

// Counts the votes and describes the outcome. Returns the winning token's heaviest voter.
const Voter& hold_poll(const VoteModel& model, const Session& session, std::span<const Voter> voters, Tokens context,
                       const Anchor& anchor, uint32_t outcomes, size_t depth, Trail& trail) {
  std::array<Tallied, Voters::kMax + 1> tokens;
  size_t count = 0;
  float total = 1;
  for (const Voter& voter : voters) {
    float weight = model.weight(trail.ballots.emplace_back(ballot_of(session, voter, anchor)));
    Tallied* entry = std::ranges::find(tokens.data(), tokens.data() + count, voter.next(), &Tallied::token);
    if (entry == tokens.data() + count) tokens[count++] = {voter.next(), 0, 0, 0, &voter, 0, 0};
    total += weight, entry->weight += weight, entry->voters += 1, entry->sources |= 1u << voter.source;
    entry->longest = std::max(entry->longest, voter.match_len);
    if (weight > entry->leader_weight) entry->leader = &voter, entry->leader_weight = weight;
  }
  tokens[count] = {};  // The runner-up of a unanimous vote.
  std::ranges::partial_sort(tokens.data(), tokens.data() + std::min(kRivals, count + 1), tokens.data() + count + 1,
                            std::greater{}, &Tallied::weight);
  const Tallied &best = tokens[0], &second = tokens[1];
  const Voter& leader = *best.leader;

  float log_odds = std::clamp(std::log(best.weight / std::max(total - best.weight, 1.f)), -8.f, 8.f);
  auto from = [&](Source a, Source b) { return (best.sources >> a | best.sources >> b) & 1; };
  auto small = [](auto value) { return static_cast<uint8_t>(value); };
  VoteModel::Winner winner{
      {odds_bucket(log_odds), len_bucket(best.longest), len_bucket(second.longest), len_bucket(best.voters),
       len_bucket(small(voters.size() - best.voters)), len_bucket(small(count)),
       second.voters ? odds_bucket(std::log(best.weight / second.weight) - 3) : small(0), leader.source,
       small(from(kPrompt, kToolForm) | from(kEarlierOutput, kThisOutput) << 1 | from(kFile, kFileForm) << 2 |
             from(kGlobal, kGlobal) << 3),
       log_bucket(leader.age / 2, 15), small(extra_agreement(leader) + 6 * (depth > 0)),
       small(relation(leader, anchor) + 7 * (anchor.drift > 0)), staleness(session, best.token), small(outcomes & 15),
       small(std::popcount(outcomes) * 15 / 32),
       // A copy tends to end where its source does.
       len_bucket(small(std::min<size_t>(leader.text.size() - leader.place.offset, 255)))},
      log_odds};
  trail.polls.push_back({trail.ballots.size(), best.token, context.back(), winner, leader.place, leader.match_len, {}});
  for (size_t i = 0; i < std::min(kRivals, count); ++i) trail.polls.back().rivals[i] = tokens[i].leader->place;
  return leader;
}

}  // namespace

void AdaptivePolicy::check(const Session& session) const {
  if (session.engine() != Engine::kRecent) throw std::invalid_argument("the adaptive policy needs its own index");
}

void AdaptivePolicy::propose(const Session& session, Tokens context, uint32_t document, const Role& role,
                             uint32_t max_len, Draft& draft) {
  draft.clear();
  if (!draft.notes) draft.notes = std::make_shared<Trail>();
  auto& trail = static_cast<Trail&>(*draft.notes);
  trail.ballots.clear(), trail.polls.clear();
  if (context.empty()) return;

  thread_local std::vector<Token> text;  // The context, then the draft.
  thread_local std::vector<Voter> storage;
  context = last(context, kMaxMatch);
  text.assign(context.begin(), context.end());

  std::lock_guard lock(mutex_);
  // A drafted token pays if it gains more than the time to verify it would at the current speed.
  double break_even = cost_ * mean_tokens_ / mean_time_;
  Voters voters(session, global_.get(), document, storage);
  Anchor anchor = trail.anchor;
  uint32_t outcomes = trail.outcomes, longest = 0;
  for (double chance = 1; draft.tokens.size() < std::min(max_len, role.cap);) {
    if (longest < kTrustedMatch || voters.all().empty()) voters.gather(text);
    voters.nominate(anchor.place, text);
    if (draft.tokens.empty())
      for (Place place : trail.skippers) voters.nominate(place, text);
    if (voters.all().empty()) return;
    const Voter& leader = hold_poll(model_, session, voters.all(), text, anchor, outcomes, draft.tokens.size(), trail);
    const Poll& poll = trail.polls.back();
    chance *= model_.chance(poll.winner, token_bias(session, poll));
    if (chance < break_even) return;

    if (draft.tokens.empty()) {
      draft.match_len = leader.match_len;
      draft.corpus = leader.place.corpus;
      draft.form = leader.form;
    }
    draft.tokens.push_back(poll.token);
    text.push_back(poll.token);
    anchor.follow(poll, poll.token);
    outcomes = outcomes << 1 | 1;
    longest = leader.match_len;
    voters.advance(poll.token);
  }
}

// Each written token that followed what a poll assumed tells that poll's truth, verified or not.
void AdaptivePolicy::learn(Session& session, Role&, const Draft& draft, const Verdict& verdict) {
  mean_tokens_ += kMeanRate * (verdict.accepted + 1 - mean_tokens_);
  mean_time_ += kMeanRate * (1 + cost_ * verdict.verified - mean_time_);
  if (!draft.notes) return;

  auto& trail = static_cast<Trail&>(*draft.notes);
  size_t ballots_start = 0;
  bool on_course = true;
  for (size_t i = 0; i < verdict.written.size(); ++i) {
    Token truth = verdict.written[i];
    session.learned.written_at[slot_of(truth)] = ++session.learned.written_count;
    if (!on_course || i >= trail.polls.size()) {
      ++trail.anchor.place.offset;
      for (Place& place : trail.skippers) ++place.offset;
      continue;
    }
    const Poll& poll = trail.polls[i];
    on_course = poll.token == truth;
    model_.learn_vote(std::span(trail.ballots).subspan(ballots_start, poll.ballots_end - ballots_start), truth);
    float error = model_.learn_chance(poll.winner, token_bias(session, poll), on_course);
    for (size_t slot : token_slots(poll.previous, poll.token))
      session.learned.token_weights[slot] -= kTokenRate * error;
    trail.anchor.follow(poll, truth);
    trail.skippers = poll.rivals;
    for (Place& place : trail.skippers) ++place.offset;
    trail.outcomes = trail.outcomes << 1 | on_course;
    ballots_start = poll.ballots_end;
  }
}

void AdaptivePolicy::set_global(std::shared_ptr<const GlobalCorpus> global) {
  std::lock_guard lock(mutex_);
  global_.swap(global);
}

std::vector<float> AdaptivePolicy::weights() {
  std::lock_guard lock(mutex_);
  return model_.weights();
}

}  // namespace agspec
