#pragma once

#include <array>

#include "text.h"

namespace agspec {

// Two small models that learn online, by AdaGrad. The first weighs each voter, log-linearly. The
// second, with one hidden layer, gives each of the leading tokens its chance. Their inputs are
// bucket numbers that describe a match. None is a token's id, so the weights hold no text.
class VoteModel {
 public:
  static constexpr size_t kBallotInputs = 11, kBallotBuckets = 256;
  static constexpr size_t kFinalistInputs = 27, kFinalistBuckets = 16, kHidden = 32;

  using Ballot = std::array<uint8_t, kBallotInputs>;
  struct Finalist {
    std::array<uint8_t, kFinalistInputs> inputs;
    float log_odds;  // From the vote alone.
  };

  static constexpr size_t kDirectWeights = kBallotInputs * kBallotBuckets;
  static constexpr size_t kOddsWeights = kDirectWeights + kFinalistInputs * kFinalistBuckets;
  static constexpr size_t kOutputWeights = kOddsWeights + kHidden;
  static constexpr size_t kHiddenWeights = kOutputWeights + kHidden;
  static constexpr size_t kWeightCount = kHiddenWeights + kFinalistInputs * kFinalistBuckets * kHidden;

  // Serving keeps the hidden layer and takes small first steps. Learning all would gain 0.3%, for twice the work.
  enum class Learning { kNone, kServing, kTraining };
  VoteModel(std::vector<float> weights, Learning learning);
  bool learns() const { return learning_ != Learning::kNone; }
  const std::vector<float>& weights() const { return weights_; }

  // Both are relative to an abstention, which weighs 1 and wins when nobody is right.
  float weight(const Ballot& ballot) const;
  float log_odds(const Finalist& finalist) const { return forward(finalist).log_odds; }

  // These only take a note. `gradient` is that of the loss, by the logarithm of the weight or odds.
  void note(const Ballot& ballot, float gradient);
  void note(const Finalist& finalist, float gradient);
  // Learns from the notes.
  void study();

 private:
  using Layer = std::array<float, kHidden>;
  struct Pass {
    float log_odds;
    Layer hidden;
  };

  Pass forward(const Finalist& finalist) const;
  void learn(const Finalist& finalist, float gradient);
  void update(size_t index, float gradient, float rate);

  Learning learning_;
  std::vector<float> weights_, squares_;
  std::vector<std::pair<Ballot, float>> ballot_notes_;
  std::vector<std::pair<Finalist, float>> finalist_notes_;
};

}  // namespace agspec
