#include "polling.h"

#include <bit>
#include <cmath>

namespace agspec {
namespace {

constexpr float kFinalistShare = 0.05f;  // Of the leading token's weight.

uint8_t small(size_t value) { return static_cast<uint8_t>(value); }
uint8_t pair(uint32_t group, uint8_t sixteen) { return small(group * 16 + sixteen); }
uint8_t log_bucket(uint32_t value, uint32_t top) { return std::min<uint32_t>(std::bit_width(value), top); }
uint8_t odds_bucket(float log_odds) { return static_cast<uint8_t>(std::clamp(log_odds * 1.5f + 6, 0.f, 15.f)); }

// 0 to 15, finest where matches are short.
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

// Agreement beyond the exact match, 0 to 5.
uint8_t extra_agreement(const Voter& voter) {
  return log_bucket(voter.match_len < 32 ? std::popcount(voter.agreement >> voter.match_len) : 0, 5);
}

// Which of the three tokens before the first mismatch agree again.
uint8_t near_agreement(const Voter& voter) {
  return voter.match_len < 24 ? voter.agreement >> (voter.match_len + 1) & 7 : 0;
}

// Which of the three tokens before a short match are of the same kind as the context's.
uint8_t likeness(const Voter& voter, Tokens context, const TokenShapes& shapes) {
  if (voter.match_len >= 8) return 0;
  Tokens before = voter.text.first(voter.place.offset);
  uint8_t bits = 0;
  for (size_t k = voter.match_len; k < std::min({size_t{voter.match_len} + 3, before.size(), context.size()}); ++k)
    bits |= (shapes.kind(from_end(before, k)) == shapes.kind(from_end(context, k))) << (k - voter.match_len);
  return bits;
}

// 0 to 6: unrelated; in step with the anchor; a little or far before it; a little, some way or far after it.
uint8_t relation(const Voter& voter, const Course& course) {
  if (voter.place.corpus != course.anchor.corpus || voter.place.document != course.anchor.document) return 0;
  int64_t ahead = int64_t{voter.place.offset} - course.anchor.offset;
  if (ahead == 0) return 1;
  if (ahead < 0) return ahead >= -int64_t{course.drift} - 1 ? 2 : ahead > -200 ? 3 : 0;
  return ahead <= 8 ? 4 : ahead <= 40 ? 5 : ahead <= 300 ? 6 : 0;
}

// 0 to 15: how long ago the model last wrote the token in this session.
uint8_t staleness(const Habits& habits, Token token) {
  uint32_t age = habits.age(token);
  return age == kNone ? 15 : log_bucket(age, 14);
}

// The votes for one token.
struct Share {
  Token token;
  float weight;
  const Voter* leader;  // The heaviest. Null if only a rename speaks for the token.
  float leader_weight;
  uint32_t voters, sources, longest, renamed;
};

class Count {
 public:
  Count(const Polling& polling, Tokens context, const Course& course)
      : polling_(polling), shapes_(polling.shapes), context_(context), course_(course) {}

  void add(const Voter& voter) {
    auto [share, weight] = cast(voter.next(), ballot_of(voter));
    share.voters += 1, voter_count_ += 1;
    share.sources |= 1u << voter.source;
    share.longest = std::max(share.longest, voter.match_len);
    if (weight > share.leader_weight) share.leader = &voter, share.leader_weight = weight;
  }

  void close(Poll& poll) {
    Share favourite = *std::ranges::max_element(shares_.data(), shares_.data() + size_, {}, &Share::weight);
    poll.favourite = favourite.token, poll.favourite_len = favourite.longest;
    add_rename(favourite);
    poll.votes_end = polling_.trail.votes.size();

    shares_[size_] = {};  // The runner-up of a unanimous vote.
    size_t leading = std::min(Poll::kCandidates, size_);
    std::ranges::partial_sort(shares_.data(), shares_.data() + leading, shares_.data() + size_, std::greater{},
                              &Share::weight);
    float rest = total_;
    poll.finalist_count = 0;
    for (size_t i = 0; i < leading; ++i) {
      Poll::Candidate& candidate = poll.candidates[i];
      candidate.token = shares_[i].token;
      if (const Voter* leader = shares_[i].leader)
        candidate.place = leader->place, candidate.match_len = leader->match_len, candidate.form = leader->form;
      if (shares_[i].weight >= kFinalistShare * shares_[0].weight) poll.finalist_count += 1, rest -= shares_[i].weight;
    }

    auto finalists = std::span(poll.candidates).first(poll.finalist_count);
    float total = 1;
    for (size_t i = 0; i < finalists.size(); ++i) {
      Poll::Candidate& each = finalists[i];
      each.finalist = describe(i, shares_[i].leader ? *shares_[i].leader : *favourite.leader, std::max(rest, 1.f));
      each.slots = Habits::slots(context_, each.token);
      float log_odds = polling_.model.log_odds(each.finalist) + polling_.habits.bias(each.slots);
      total += each.chance = std::exp(std::clamp(log_odds, -20.f, 20.f));
    }
    for (Poll::Candidate& each : finalists) each.chance /= total;
    poll.winner_index = std::ranges::max_element(finalists, {}, &Poll::Candidate::chance) - finalists.begin();
  }

 private:
  std::pair<Share&, float> cast(Token token, const VoteModel::Ballot& ballot) {
    float weight = polling_.model.weight(ballot);
    polling_.trail.votes.push_back({token, weight, ballot});
    Share* share = std::ranges::find(shares_.data(), shares_.data() + size_, token, &Share::token);
    if (share == shares_.data() + size_) shares_[size_++] = {token, 0, nullptr, 0, 0, 0, 0, 0};
    total_ += weight, share->weight += weight;
    return {*share, weight};
  }

  VoteModel::Ballot ballot_of(const Voter& voter) const {
    uint8_t len = len_bucket(voter.match_len), age = log_bucket(voter.age / 2, 15);
    return {pair(voter.source, len),
            pair(voter.source, age),
            pair(voter.route, len),
            pair(voter.route, age),
            pair(extra_agreement(voter), len),
            pair(near_agreement(voter), len),
            pair(likeness(voter, context_, shapes_), len),
            pair(relation(voter, course_) + 7 * (course_.drift > 3), len),
            pair(len / 2, staleness(polling_.habits, voter.next())),
            pair(shapes_.kind(voter.next()), len),
            pair(shapes_.kind(context_.back()), small(voter.source + 8 * (len > 2)))};
  }

  // Its ballot takes buckets of the first two inputs that no source has.
  void add_rename(const Share& favourite) {
    const Rename& rename = polling_.trail.rename_of(favourite.token);
    if (rename.from != favourite.token) return;
    uint32_t repeats = std::min(rename.repeats, 3u);
    VoteModel::Ballot ballot;
    ballot.fill(UINT8_MAX);
    ballot[0] = pair(kSourceCount + repeats, len_bucket(favourite.longest));
    ballot[1] = pair(kSourceCount, log_bucket(course_.written - rename.written_at, 15));
    cast(rename.to, ballot).first.renamed = 1 + repeats;
  }

  VoteModel::Finalist describe(size_t rank, const Voter& leader, float rest) const {
    const Share &share = shares_[rank], &rival = shares_[rank == 0];
    auto from = [&](Source a, Source b) { return (share.sources >> a | share.sources >> b) & 1; };
    size_t column = 0, letters = 0;  // A match of words says more than one of signs.
    while (column < std::min<size_t>(context_.size(), 64) && !shapes_.ends_line(from_end(context_, column))) ++column;
    for (Token token : last(context_, std::min(share.longest, 12u)))
      letters += shapes_.is_word(token) ? shapes_.size(token) : 0;
    Tokens ahead = leader.text.subspan(leader.place.offset);
    return {{odds_bucket(std::log(share.weight / std::max(total_ - share.weight, 1.f))),
             rival.weight > 0 ? odds_bucket(std::log(share.weight / rival.weight) - 1) : small(15),
             len_bucket(share.longest),
             len_bucket(rival.longest),
             len_bucket(share.voters),
             len_bucket(voter_count_ - share.voters),
             len_bucket(size_),
             small(share.renamed),
             small(leader.source + 8 * (rank > 0)),
             small(from(kPrompt, kToolForm) | from(kEarlierOutput, kThisOutput) << 1 | from(kFile, kFileForm) << 2 |
                   from(kGlobal, kGlobal) << 3),
             log_bucket(leader.age / 2, 15),
             small(extra_agreement(leader) + 6 * (polling_.trail.polls.size() > 1)),
             small(relation(leader, course_) + 7 * (course_.drift > 0)),
             len_bucket(ahead.size()),  // A copy tends to end where its source does.
             staleness(polling_.habits, share.token),
             staleness(polling_.habits, ahead.size() > 1 ? ahead[1] : kNone),
             small(course_.outcomes & 15),
             small(std::popcount(course_.outcomes) * 15 / 32),
             static_cast<uint8_t>(polling_.trail.hit_rate * 15.9f),
             log_bucket(course_.written, 15),
             shapes_.kind(share.token),
             shapes_.size(share.token),
             shapes_.kind(context_.back()),
             shapes_.size(context_.back()),
             shapes_.kind(context_.size() > 1 ? from_end(context_, 1) : kNone),
             len_bucket(column),
             len_bucket(letters / 2)},
            std::clamp(std::log(share.weight / rest), -8.f, 8.f)};
  }

  const Polling& polling_;
  const TokenShapes& shapes_;
  Tokens context_;
  const Course& course_;
  std::array<Share, Voters::kMax + 2> shares_;
  size_t size_ = 0, voter_count_ = 0;
  float total_ = 1;
};

}  // namespace

Poll& Polling::hold(std::span<const Voter> voters, Tokens context, const Course& course) const {
  Count count(*this, context, course);
  for (const Voter& voter : voters) count.add(voter);
  count.close(trail.polls.emplace_back());
  return trail.polls.back();
}

}  // namespace agspec
