#pragma once

#include "policy/request_state.h"
#include "policy/token_traits.h"

namespace agspec {

// Predicts one token. Each voter, an earlier occurrence of the context's end, votes for the token that followed it.
// `model` weighs the votes, and gives the leading tokens their probabilities.
struct CandidateScorer {
  const VoteModel& model;
  const TokenTraits& traits;  // The traits give each token's length and class of characters.
  const TokenStats& token_stats;
  RequestState& state;

  // Appends a prediction to the state. The prediction is empty if no token has a vote. `context` must not be empty.
  // Voters near `cursor`, the place that the request is copying, weigh more. `contexts` are keys for the situation,
  // such as the last token with the open bracket. Where matches are short, tokens once written under those keys get
  // votes.
  Prediction& score(std::span<const Voter> voters, Tokens context, const CopyCursor& cursor,
                    const Contexts* contexts = nullptr) const;
};

}  // namespace agspec
