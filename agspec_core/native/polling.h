#pragma once

#include "token_shapes.h"
#include "trail.h"

namespace agspec {

// Describes voters and tokens to the model, and counts the votes. A change here needs `make train`.
struct Polling {
  const VoteModel& model;
  const TokenShapes& shapes;
  const Habits& habits;
  Trail& trail;

  // Appends a poll to the trail. Neither `voters` nor `context` may be empty.
  Poll& hold(std::span<const Voter> voters, Tokens context, const Course& course) const;
  // Appends an empty poll, for a position that has no voters.
  Poll& abstain() const { return trail.polls.emplace_back(); }
};

}  // namespace agspec
