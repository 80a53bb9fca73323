// What the vote model sees. Each feature is a small bucket number, and none is a token's id.
//
// The weights file names its blocks after these, so adding, removing or renaming one is an error until
// `make train` has run. Rename a feature whenever its meaning changes.
#pragma once

#include <array>
#include <cstdint>

#include "policy/contexts.h"

namespace agspec {

// Of one voter, in 256 buckets. Each crosses two quantities; `len` is the length of the voter's match.
#define AGSPEC_VOTER_FEATURES(X)                                                          \
  X(source_by_len) /* A prompt, an earlier reply, a file, and so on. */                   \
  X(source_by_age)                                                                        \
  X(route_by_len) /* How it was found. */                                                 \
  X(route_by_age)                                                                         \
  X(extra_agreement_by_len) /* How many tokens agree beyond the first mismatch. */        \
  X(near_agreement_by_len)  /* Which of the three just beyond it do. */                   \
  X(kind_agreement_by_len)  /* Which of those are at least of the same kind. */           \
  X(cursor_distance_by_len) /* Where it lies, from the place that is being copied. */     \
  X(len_by_staleness)       /* How long ago the model last wrote its token. */            \
  X(token_kind_by_len)                                                                    \
  X(last_kind_by_source)                                                                  \
  X(affinity_by_len) /* How often and how lately this request has copied from near it. */ \
  X(affinity_by_source)                                                                   \
  X(reply_place_by_source) /* Whether it lies as far into its reply as the request is. */ \
  X(crowd_by_len)          /* How many voters before it, from its corpus, had the same token. */

// Of one candidate token, in 16 buckets. Its leader is its heaviest voter, and its rival the best other token.
#define AGSPEC_CANDIDATE_FEATURES(X)                                      \
  X(odds_against_all)                                                     \
  X(odds_against_rival)                                                   \
  X(longest_match)                                                        \
  X(rival_longest_match)                                                  \
  X(voters_for)                                                           \
  X(voters_against)                                                       \
  X(distinct_tokens)                                                      \
  X(rename_repeats)                                                       \
  X(leader_source)                                                        \
  X(all_sources)                                                          \
  X(leader_age)                                                           \
  X(leader_extra_agreement)                                               \
  X(leader_cursor_distance)                                               \
  X(leader_tokens_left) /* A copy tends to end where its source does. */  \
  X(staleness)                                                            \
  X(next_staleness) /* Of the token after it in the leader's text. */     \
  X(last_outcomes)  /* Which of the last four predictions were right. */  \
  X(recent_hits)                                                          \
  X(request_hit_rate)                                                     \
  X(output_len)                                                           \
  X(token_kind)                                                           \
  X(token_size)                                                           \
  X(last_kind)                                                            \
  X(last_size)                                                            \
  X(second_last_kind)                                                     \
  X(column)                                                               \
  X(matched_letters)                                                      \
  X(leader_affinity)                                                      \
  X(own_voters)   /* From the live_text's corpora, */                     \
  X(other_voters) /* and from the global and shared ones. */              \
  X(own_longest_match)                                                    \
  X(other_longest_match)                                                  \
  X(weight)                                                               \
  X(leader_share)                                                         \
  X(next_kind)                                                            \
  X(rival_kind)                                                           \
  X(rival_source)                                                         \
  X(third_last_kind)                                                      \
  X(mismatch_kind)                                                        \
  X(cursor_drift)                                                         \
  X(leader_route)                                                         \
  X(counted_share)   /* Of its weight, from the counts, if they voted. */ \
  AGSPEC_CONTEXTS(X) /* Its share of each context's count. These come last. */

// Of the one vote that a token gets from the counts, in 256 buckets. Each context's crosses the token's count with the
// other tokens', and these come first.
#define AGSPEC_COUNT_FEATURES(X) \
  AGSPEC_CONTEXTS(X)             \
  X(kind_by_last_kind)           \
  X(longest_match_by_leaders)    \
  X(kind_by_staleness)

#define AGSPEC_FIELD(name) uint8_t name = 0;
#define AGSPEC_NAME(name) #name,
struct VoterFeatures {
  AGSPEC_VOTER_FEATURES(AGSPEC_FIELD)
};
struct CountFeatures {
  AGSPEC_COUNT_FEATURES(AGSPEC_FIELD)
};
struct CandidateFeatures {
  AGSPEC_CANDIDATE_FEATURES(AGSPEC_FIELD)
};
constexpr std::array kVoterFeatureNames = {AGSPEC_VOTER_FEATURES(AGSPEC_NAME)};
constexpr std::array kCountFeatureNames = {AGSPEC_COUNT_FEATURES(AGSPEC_NAME)};
constexpr std::array kCandidateFeatureNames = {AGSPEC_CANDIDATE_FEATURES(AGSPEC_NAME)};
#undef AGSPEC_FIELD
#undef AGSPEC_NAME

constexpr size_t kVoterFeatureCount = kVoterFeatureNames.size(), kVoterBuckets = 256;
constexpr size_t kCountFeatureCount = kCountFeatureNames.size();
constexpr size_t kCandidateFeatureCount = kCandidateFeatureNames.size(), kCandidateBuckets = 16;

}  // namespace agspec
