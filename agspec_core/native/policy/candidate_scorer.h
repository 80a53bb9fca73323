#pragma once

#include "policy/request_state.h"
#include "policy/token_traits.h"

namespace agspec {

// Predicts one token: computes the voters' features, counts their votes, and gives the leading tokens their chances.
struct CandidateScorer {
  const VoteModel& model;
  const TokenTraits& traits;
  const TokenStats& token_stats;
  RequestState& state;

  // Appends a prediction to the state. The prediction is empty if no token has a vote. `context` must not be empty.
  // With `contexts`, the session's counts vote too where the voters' matches are short.
  Prediction& score(std::span<const Voter> voters, Tokens context, const CopyCursor& cursor,
                    const Contexts* contexts = nullptr) const;
};

}  // namespace agspec
