#include "policy/candidate_scorer.h"

#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>

namespace agspec {
namespace {

constexpr float kFinalistFraction = 0.05f;  // Only tokens with this fraction of the top weight get a probability.
constexpr uint32_t kMaxMatchForCounts = 7;  // Beside a longer match, the session's token counts add nothing.

uint8_t small(size_t value) { return static_cast<uint8_t>(value); }
// Returns one bucket for two features. `sixteen` must be below 16.
uint8_t pair(uint32_t group, uint8_t sixteen) { return small(group * 16 + sixteen); }
// Returns `bucket`, which is below `count`, or its twin in a second set of `count` buckets if the flag is set.
uint8_t flagged(size_t bucket, size_t count, bool flag) { return small(flag ? count + bucket : bucket); }
uint8_t log_bucket(uint32_t value, uint32_t top) { return std::min<uint32_t>(std::bit_width(value), top); }
uint8_t odds_bucket(float log_odds) { return static_cast<uint8_t>(std::clamp(log_odds * 1.5f + 6, 0.f, 15.f)); }

// Returns a bucket from 0 to 15. The buckets are finest for short lengths.
uint8_t len_bucket(size_t len) {
  constexpr std::array<uint32_t, 15> kStarts = {1, 2, 3, 4, 5, 6, 8, 10, 13, 17, 24, 36, 56, 100, 200};
  static constexpr auto kBuckets = [&] {
    std::array<uint8_t, kMaxMatch + 1> buckets{};
    for (uint32_t each = 0; each <= kMaxMatch; ++each)
      for (uint32_t start : kStarts) buckets[each] += each >= start;
    return buckets;
  }();
  return kBuckets[std::min<size_t>(len, kMaxMatch)];
}

// Returns a bucket from 0 to 5 for how many tokens agree beyond the exact match.
uint8_t extra_agreement(const Voter& voter) {
  return log_bucket(voter.match_len < 32 ? std::popcount(voter.agreement >> voter.match_len) : 0, 5);
}

// Returns a bit for each of the three tokens before the first mismatch that agrees again.
uint8_t near_agreement(const Voter& voter) {
  return voter.match_len < 24 ? voter.agreement >> (voter.match_len + 1) & 7 : 0;
}

// Returns a bit for each of the three tokens before a short match that has the context's class of characters.
uint8_t kind_agreement(const Voter& voter, Tokens context, const TokenTraits& traits) {
  if (voter.match_len >= 8) return 0;
  Tokens before = voter.text.first(voter.place.offset);
  uint8_t bits = 0;
  for (size_t k = voter.match_len; k < std::min({size_t{voter.match_len} + 3, before.size(), context.size()}); ++k)
    bits |= (traits.kind(from_end(before, k)) == traits.kind(from_end(context, k))) << (k - voter.match_len);
  return bits;
}

// Returns where the voter lies from the place being copied: 0 is unrelated, 1 is in step, 2 and 3 are a little and far
// before, and 4 to 6 are a little, some way and far after.
uint8_t cursor_distance(const Voter& voter, const CopyCursor& cursor) {
  if (voter.place.corpus != cursor.anchor.corpus || voter.place.document != cursor.anchor.document) return 0;
  int64_t ahead = int64_t{voter.place.offset} - cursor.anchor.offset;
  if (ahead == 0) return 1;
  if (ahead < 0) return ahead >= -int64_t{cursor.drift} - 1 ? 2 : ahead > -200 ? 3 : 0;
  return ahead <= 8 ? 4 : ahead <= 40 ? 5 : ahead <= 300 ? 6 : 0;
}

// Returns a bucket from 0 to 15 for how long ago the model last wrote the token in this session.
uint8_t staleness(const TokenStats& token_stats, Token token) {
  uint32_t age = token_stats.age(token);
  return age == kNone ? 15 : log_bucket(age, 14);
}

// Returns a bucket from 0 to 15 for how far apart the voter and the request are in their replies, and how early the
// request is in its own.
uint8_t reply_place(const Voter& voter, uint32_t written) {
  if (voter.place.offset < voter.reply_start) return voter.match_len >= written;
  uint32_t offset = voter.place.offset - voter.reply_start;
  uint32_t apart = std::max(offset, written) - std::min(offset, written);
  return 2 + flagged(log_bucket(apart, 6), 7, written < 24);
}

// This stands in for a token's heaviest voter if there is none. No real voter has its `route` (how it was found), 15.
constexpr Voter kNoVoter = {{}, {}, 0, 0, 0, 0, 0, 15, kShared, false, false};

// Sums up the votes for one token.
struct Support {
  Token token;
  float weight;
  const Voter* leader;  // The leader is the heaviest voter, or null if only a rename or the counts vote for the token.
  float leader_weight;
  uint32_t voters, sources, longest, renamed;
  // Side 0 is the session's own text, and side 1 the global and shared corpora, which all sessions read.
  std::array<uint32_t, 2> voters_by_side, longest_by_side;
  std::array<uint8_t, Contexts::kCount> counts;  // Each context has seen the token this often.
  uint16_t is_latest;                            // A context's bit is set if the token was its latest.
  float counted_weight;
};

template <class Features>
VoteModel::VoterInputs inputs_of(const Features& features) {
  VoteModel::VoterInputs inputs = {{}, std::is_same_v<Features, CountFeatures>};
  std::memcpy(inputs.buckets.data(), &features, sizeof features);
  return inputs;
}

// Returns a bucket from 0 to 15 for a token's `count` out of a context's `total`.
uint8_t share_bucket(uint32_t count, uint32_t total) {
  if (count == 0) return total == 0 ? 0 : total < 3 ? 1 : total < 10 ? 2 : 3;
  if (count == total) return count < 3 ? 3 + count : count < 6 ? 6 : 7;
  return 8 + flagged(4 * count / total, 4, count > 2);
}

class VoteCount {
 public:
  VoteCount(const CandidateScorer& scorer, Tokens context, const CopyCursor& cursor)
      : scorer_(scorer), traits_(scorer.traits), context_(context), cursor_(cursor) {}

  void add(const Voter& voter) {
    Support& support = support_of(voter.next());
    bool side = voter.source >= kGlobal;
    float weight = cast(support, features_of(voter, support.voters_by_side[side]));
    support.voters_by_side[side] += 1;
    support.longest_by_side[side] = std::max(support.longest_by_side[side], voter.match_len);
    support.voters += 1;
    voter_count_ += 1;
    support.sources |= 1u << voter.source;
    support.longest = std::max(support.longest, voter.match_len);
    if (weight > support.leader_weight) {
      support.leader = &voter;
      support.leader_weight = weight;
    }
  }

  // Fills in `prediction`, after the last `add`.
  void close(Prediction& prediction, const Contexts* contexts) {
    supports_[size_] = {};  // This empty entry is the majority if there was no voter.
    Support majority = *std::ranges::max_element(supports_.data(), supports_.data() + size_, {}, &Support::weight);
    prediction.majority = majority.token;
    prediction.majority_len = majority.longest;
    if (size_ > 0) add_rename(majority);
    if (contexts && majority.longest <= kMaxMatchForCounts) add_counts(contexts->hashes(), majority);
    prediction.votes_end = scorer_.state.votes.size();

    if (size_ == 0) return;

    supports_[size_] = {};  // This empty entry is the runner-up of a unanimous vote.
    size_t leading = std::min(Prediction::kCandidates, size_);
    std::ranges::partial_sort(supports_.data(), supports_.data() + leading, supports_.data() + size_, std::greater{},
                              &Support::weight);
    float rest = total_;
    prediction.finalist_count = 0;
    for (size_t i = 0; i < leading; ++i) {
      Prediction::Candidate& candidate = prediction.candidates[i];
      candidate.token = supports_[i].token;
      if (const Voter* leader = supports_[i].leader) {
        candidate.place = leader->place;
        candidate.match_len = leader->match_len;
        candidate.form = leader->form;
      }
      if (supports_[i].weight >= kFinalistFraction * supports_[0].weight) {
        candidate.slots = TokenStats::slots(context_, candidate.token);
        scorer_.token_stats.prefetch(candidate.slots);
        prediction.finalist_count += 1;
        rest -= supports_[i].weight;
      }
    }

    auto finalists = std::span(prediction.candidates).first(prediction.finalist_count);
    float total = 1;
    for (size_t i = 0; i < finalists.size(); ++i) {
      Prediction::Candidate& each = finalists[i];
      each.inputs = describe(i, supports_[i].leader ? *supports_[i].leader : kNoVoter, std::max(rest, 1.f));
      float log_odds = scorer_.model.log_odds(each.inputs) + scorer_.token_stats.bias(each.slots);
      each.chance = std::exp(std::clamp(log_odds, -20.f, 20.f));
      total += each.chance;
    }
    for (Prediction::Candidate& each : finalists) each.chance /= total;
    prediction.winner_index =
        std::ranges::max_element(finalists, {}, &Prediction::Candidate::chance) - finalists.begin();
  }

 private:
  Support& support_of(Token token) {
    Support* support = std::ranges::find(supports_.data(), supports_.data() + size_, token, &Support::token);
    if (support == supports_.data() + size_) supports_[size_++] = {token, 0, nullptr, 0, 0, 0, 0, 0, {}, {}, {}, 0, 0};
    return *support;
  }

  // Returns the vote's weight.
  float cast(Support& support, const VoteModel::VoterInputs& features) {
    float weight = scorer_.model.weight(features);
    scorer_.state.votes.push_back({support.token, weight, features});
    total_ += weight;
    support.weight += weight;
    return weight;
  }

  // `crowd` is how many voters on this voter's side have already voted for its token.
  VoteModel::VoterInputs features_of(const Voter& voter, uint32_t crowd) const {
    uint8_t affinity = scorer_.state.affinities.bucket(voter.place, cursor_.written);
    uint8_t len = len_bucket(voter.match_len);
    uint8_t age = log_bucket(voter.age / 2, 15);
    return inputs_of(VoterFeatures{
        .source_by_len = pair(voter.source, len),
        .source_by_age = pair(voter.source, age),
        .route_by_len = pair(voter.route, len),
        .route_by_age = pair(voter.route, age),
        .extra_agreement_by_len = pair(extra_agreement(voter), len),
        .near_agreement_by_len = pair(near_agreement(voter), len),
        .kind_agreement_by_len = pair(kind_agreement(voter, context_, traits_), len),
        .cursor_distance_by_len = pair(flagged(cursor_distance(voter, cursor_), 7, cursor_.drift > 3), len),
        .len_by_staleness = pair(len / 2, staleness(scorer_.token_stats, voter.next())),
        .token_kind_by_len = pair(traits_.kind(voter.next()), len),
        .last_kind_by_source = pair(traits_.kind(context_.back()), flagged(voter.source, 8, len > 2)),
        .affinity_by_len = pair(affinity, len),
        .affinity_by_source = pair(voter.source, affinity),
        .reply_place_by_source = pair(voter.source, reply_place(voter, cursor_.written)),
        .crowd_by_len = pair(flagged(log_bucket(crowd, 7), 8, voter.source >= kGlobal), len),
    });
  }

  // Votes for the token that the model lately wrote in place of the majority's. Such a rename has no occurrence, so its
  // vote uses buckets of the two source features that no real source has.
  void add_rename(const Support& majority) {
    const Rename& rename = scorer_.state.rename_of(majority.token);
    if (rename.from != majority.token) return;
    uint32_t repeats = std::min(rename.repeats, 3u);
    VoteModel::VoterInputs features;
    features.buckets.fill(UINT8_MAX);
    features.buckets[offsetof(VoterFeatures, source_by_len)] =
        pair(kSourceCount + repeats, len_bucket(majority.longest));
    features.buckets[offsetof(VoterFeatures, source_by_age)] =
        pair(kSourceCount, log_bucket(cursor_.written - rename.written_at, 15));
    Support& support = support_of(rename.to);
    cast(support, features);
    support.renamed = 1 + repeats;
  }

  // Every token that has a voter or a count gets one more vote, whose weight all the contexts decide together.
  void add_counts(const Contexts::Hashes& hashes, const Support& majority) {
    has_counts_ = true;
    for (size_t context = 0; context < hashes.size(); ++context) {
      const ContextCounts::Row* row = scorer_.token_stats.counts.find(hashes[context]);
      for (size_t i = 0; row && i < row->counts.size() && row->counts[i] > 0; ++i) {
        Support& support = support_of(row->tokens[i]);
        support.counts[context] = row->counts[i];
        if (i == 0) support.is_latest |= 1 << context;
        totals_[context] += row->counts[i];
      }
    }
    for (Support& support : std::span(supports_).first(size_)) {
      CountFeatures features = {};
      uint8_t kind = traits_.kind(support.token);
      features.kind_by_last_kind = pair(kind, traits_.kind(context_.back()));
      features.longest_match_by_leaders = pair(len_bucket(majority.longest), len_bucket(support.longest));
      features.kind_by_staleness = pair(kind, staleness(scorer_.token_stats, support.token));
      VoteModel::VoterInputs inputs = inputs_of(features);
      for (size_t context = 0; context < hashes.size(); ++context) {
        uint32_t count = support.counts[context];
        uint8_t own = flagged(count < 4 ? count : 1 + log_bucket(count, 6), 8, support.is_latest >> context & 1);
        inputs.buckets[context] = pair(own, len_bucket(totals_[context] - count));
      }
      support.counted_weight = cast(support, inputs);
    }
  }

  // `rest` is the weight of the votes for tokens that are too light to get a probability.
  VoteModel::CandidateInputs describe(size_t rank, const Voter& leader, float rest) const {
    const Support& support = supports_[rank];
    const Support& rival = supports_[rank == 0 ? 1 : 0];
    auto from = [&](Source a, Source b) { return (support.sources >> a | support.sources >> b) & 1; };
    size_t column = 0;
    while (column < std::min<size_t>(context_.size(), 64) && !traits_.ends_line(from_end(context_, column))) ++column;
    size_t letters = 0;  // A match of words says more than one of signs.
    for (Token token : last(context_, std::min(support.longest, 12u)))
      letters += traits_.is_word(token) ? traits_.size(token) : 0;
    Tokens ahead = leader.text.subspan(leader.place.offset);
    CandidateFeatures features{
        .odds_against_all = odds_bucket(std::log(support.weight / std::max(total_ - support.weight, 1.f))),
        .odds_against_rival = rival.weight > 0 ? odds_bucket(std::log(support.weight / rival.weight) - 1) : small(15),
        .longest_match = len_bucket(support.longest),
        .rival_longest_match = len_bucket(rival.longest),
        .voters_for = len_bucket(support.voters),
        .voters_against = len_bucket(voter_count_ - support.voters),
        .distinct_tokens = len_bucket(size_),
        .rename_repeats = small(support.renamed),
        .leader_source = flagged(leader.source, 8, rank > 0),
        .all_sources = small(from(kPrompt, kRespelled) | from(kEarlierOutput, kThisOutput) << 1 |
                             from(kFile, kFileForm) << 2 | from(kGlobal, kShared) << 3),
        .leader_age = log_bucket(leader.age / 2, 15),
        .leader_extra_agreement = flagged(extra_agreement(leader), 6, scorer_.state.predictions.size() > 1),
        .leader_cursor_distance = flagged(cursor_distance(leader, cursor_), 7, cursor_.drift > 0),
        .leader_tokens_left = len_bucket(ahead.size()),
        .staleness = staleness(scorer_.token_stats, support.token),
        .next_staleness = staleness(scorer_.token_stats, ahead.size() > 1 ? ahead[1] : kNone),
        .last_outcomes = small(cursor_.outcomes & 15),
        .recent_hits = small(std::popcount(cursor_.outcomes) * 15 / 32),
        .request_hit_rate = static_cast<uint8_t>(scorer_.state.hit_rate * 15.9f),
        .output_len = log_bucket(cursor_.written, 15),
        .token_kind = traits_.kind(support.token),
        .token_size = traits_.size(support.token),
        .last_kind = traits_.kind(context_.back()),
        .last_size = traits_.size(context_.back()),
        .second_last_kind = traits_.kind(context_.size() > 1 ? from_end(context_, 1) : kNone),
        .column = len_bucket(column),
        .matched_letters = len_bucket(letters / 2),
        .leader_affinity = scorer_.state.affinities.bucket(leader.place, cursor_.written),
        .own_voters = len_bucket(support.voters_by_side[0]),
        .other_voters = len_bucket(support.voters_by_side[1]),
        .own_longest_match = len_bucket(support.longest_by_side[0]),
        .other_longest_match = len_bucket(support.longest_by_side[1]),
        .weight = odds_bucket(std::log(support.weight)),
        .leader_share = small(15 * support.leader_weight / support.weight),
        .next_kind = traits_.kind(ahead.size() > 1 ? ahead[1] : kNone),
        .rival_kind = rival.weight > 0 ? traits_.kind(rival.token) : small(0),
        .rival_source = small(rival.leader ? 1 + rival.leader->source : 0),
        .third_last_kind = traits_.kind(context_.size() > 2 ? from_end(context_, 2) : kNone),
        .mismatch_kind = small(leader.place.offset > leader.match_len
                                   ? traits_.kind(leader.text[leader.place.offset - leader.match_len - 1])
                                   : 0),
        .cursor_drift = small(cursor_.anchor.corpus == kNoCorpus ? 15 : log_bucket(cursor_.drift, 14)),
        .leader_route = leader.route,
        .counted_share = small(has_counts_ ? 14 * support.counted_weight / support.weight : 15),
    };
    auto buckets = std::bit_cast<VoteModel::CandidateBuckets>(features);
    std::ranges::transform(support.counts, totals_, buckets.end() - Contexts::kCount, share_bucket);
    return {buckets, std::clamp(std::log(support.weight / rest), -8.f, 8.f)};
  }

  const CandidateScorer& scorer_;
  const TokenTraits& traits_;
  Tokens context_;
  const CopyCursor& cursor_;
  std::array<Support, Voters::kMax + 2 + Contexts::kCount * ContextCounts::kFollowers> supports_;
  std::array<uint32_t, Contexts::kCount> totals_ = {};  // Each entry is the sum of one context's counts.
  size_t size_ = 0;
  size_t voter_count_ = 0;
  float total_ = 1;
  bool has_counts_ = false;
};

}  // namespace

Prediction& CandidateScorer::score(std::span<const Voter> voters, Tokens context, const CopyCursor& cursor,
                                   const Contexts* contexts) const {
  VoteCount count(*this, context, cursor);
  for (const Voter& voter : voters) token_stats.prefetch_age(voter.next());
  for (const Voter& voter : voters) count.add(voter);
  count.close(state.predictions.emplace_back(), contexts);
  return state.predictions.back();
}

}  // namespace agspec
