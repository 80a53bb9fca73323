// These features are the vote model's inputs. Each feature is a small bucket number, and none is a token's id.
//
// The weights file names its blocks after the features, so adding, removing or renaming one is an error until
// `make train` has run. Rename a feature whenever its meaning changes.
//
// A voter is an earlier occurrence of the request's last tokens, which votes for the token after it. Its age is the
// number of tokens indexed since. A token's kind is its class of characters, such as letters or white space. The
// cursor is the place that the request is copying. A context is a short key for what precedes a token, such as the
// last token with the open bracket, and a session counts which tokens it has written in each context.
#pragma once

#include <array>
#include <cstdint>

#include "policy/contexts.h"

namespace agspec {

// These features describe one voter, in 256 buckets each. Each crosses two quantities, and `len` is the length of the
// voter's match.
#define AGSPEC_VOTER_FEATURES(X)                                                                            \
  X(source_by_len) /* The source is a prompt, an earlier reply, a file, and so on. */                       \
  X(source_by_age)                                                                                          \
  X(route_by_len) /* The route is how the voter was found: by a lookup, or by following a copy. */          \
  X(route_by_age)                                                                                           \
  X(extra_agreement_by_len) /* This counts the tokens that agree beyond the first mismatch. */              \
  X(near_agreement_by_len)  /* This says which of the three tokens beyond the mismatch agree. */            \
  X(kind_agreement_by_len)  /* This says which of the three tokens before the match agree in kind. */       \
  X(cursor_distance_by_len)                                                                                 \
  X(len_by_staleness) /* Staleness is how long ago the model last wrote the voter's token. */               \
  X(token_kind_by_len)                                                                                      \
  X(last_kind_by_source)                                                                                    \
  X(affinity_by_len) /* Affinity is how often and how lately the request copied from near the voter. */     \
  X(affinity_by_source)                                                                                     \
  X(reply_place_by_source) /* This says whether the voter and the request are as far into their replies. */ \
  X(crowd_by_len)          /* The crowd is the token's earlier voters, own and other ones counted apart. */

// These features describe one candidate token, in 16 buckets each. The token's leader is its heaviest voter, and its
// rival is the best other token.
#define AGSPEC_CANDIDATE_FEATURES(X)                                                                \
  X(odds_against_all)                                                                               \
  X(odds_against_rival)                                                                             \
  X(longest_match)                                                                                  \
  X(rival_longest_match)                                                                            \
  X(voters_for)                                                                                     \
  X(voters_against)                                                                                 \
  X(distinct_tokens)                                                                                \
  X(rename_repeats) /* The request has so often written this token where its source has another. */ \
  X(leader_source)                                                                                  \
  X(all_sources)                                                                                    \
  X(leader_age)                                                                                     \
  X(leader_extra_agreement)                                                                         \
  X(leader_cursor_distance)                                                                         \
  X(leader_tokens_left) /* A copy tends to end where its source does. */                            \
  X(staleness)                                                                                      \
  X(next_staleness) /* The next token is the one after the candidate in the leader's text. */       \
  X(last_outcomes)  /* This says which of the last four predictions were right. */                  \
  X(recent_hits)                                                                                    \
  X(request_hit_rate)                                                                               \
  X(output_len)                                                                                     \
  X(token_kind)                                                                                     \
  X(token_size)                                                                                     \
  X(last_kind)                                                                                      \
  X(last_size)                                                                                      \
  X(second_last_kind)                                                                               \
  X(column)                                                                                         \
  X(matched_letters) /* The longest match has this many letters. */                                 \
  X(leader_affinity)                                                                                \
  X(own_voters)   /* Own voters come from the session corpus and the workspace. */                  \
  X(other_voters) /* Other voters come from the global and shared corpora. */                       \
  X(own_longest_match)                                                                              \
  X(other_longest_match)                                                                            \
  X(weight)                                                                                         \
  X(leader_share)                                                                                   \
  X(next_kind)                                                                                      \
  X(rival_kind)                                                                                     \
  X(rival_source)                                                                                   \
  X(third_last_kind)                                                                                \
  X(mismatch_kind) /* This is the kind of the token before the match in the leader's text. */       \
  X(cursor_drift)  /* The request has written this many tokens since it left the copy. */           \
  X(leader_route)                                                                                   \
  X(counted_share)   /* The contexts' counts gave this share of the token's weight. */              \
  AGSPEC_CONTEXTS(X) /* The token's shares of the contexts' counts must come last. */

// These features describe the one vote that a token gets from the contexts' counts, in 256 buckets each. A context's
// feature crosses the token's count with the other tokens' counts. The contexts must come first.
#define AGSPEC_COUNT_FEATURES(X)                                                                      \
  AGSPEC_CONTEXTS(X)                                                                                  \
  X(kind_by_last_kind)                                                                                \
  X(longest_match_by_leaders) /* This crosses the leading token's longest match with this token's. */ \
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

constexpr size_t kVoterFeatureCount = kVoterFeatureNames.size();
constexpr size_t kVoterBuckets = 256;
constexpr size_t kCountFeatureCount = kCountFeatureNames.size();
constexpr size_t kCandidateFeatureCount = kCandidateFeatureNames.size();
constexpr size_t kCandidateBuckets = 16;

}  // namespace agspec
