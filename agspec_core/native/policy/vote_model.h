#pragma once

#include <array>
#include <string>

#include "index/text.h"
#include "policy/features.h"

namespace agspec {

// Holds two small models that learn online, by AdaGrad. The first weighs each voter, log-linearly. The
// second, with one hidden layer, gives each of the leading tokens its chance.
class VoteModel {
 public:
  static constexpr size_t kHidden = 32;
  // The inputs hold the features as arrays, so that loops can index them.
  struct VoterInputs {
    std::array<uint8_t, std::max(kVoterFeatureCount, kCountFeatureCount)> buckets;
    bool is_count = false;  // The buckets are CountFeatures, and not VoterFeatures.

    size_t size() const { return is_count ? kCountFeatureCount : kVoterFeatureCount; }
    size_t weight_index(size_t i) const {
      return ((is_count ? kVoterFeatureCount : 0) + i) * kVoterBuckets + buckets[i];
    }
  };
  using CandidateBuckets = std::array<uint8_t, kCandidateFeatureCount>;
  struct CandidateInputs {
    CandidateBuckets buckets;
    float log_odds;  // The vote alone gives the token these log-odds.
  };

  // Each constant but the last is where a block starts in the array of weights, after the voters' block. A direct
  // weight adds to a candidate's log-odds, and an odds weight carries the vote's log-odds into a hidden unit.
  static constexpr size_t kDirectWeights = (kVoterFeatureCount + kCountFeatureCount) * kVoterBuckets;
  static constexpr size_t kOddsWeights = kDirectWeights + kCandidateFeatureCount * kCandidateBuckets;
  static constexpr size_t kOutputWeights = kOddsWeights + kHidden;
  static constexpr size_t kHiddenWeights = kOutputWeights + kHidden;
  static constexpr size_t kWeightCount = kHiddenWeights + kCandidateFeatureCount * kCandidateBuckets * kHidden;

  // Serving freezes the hidden layer and takes small first steps. Learning that layer too would take twice the work,
  // and add only 0.3% to the modelled speed-up.
  enum class Learning { kNone, kServing, kTraining };
  // Returns the name and size of each block of weights, in order.
  static std::vector<std::pair<std::string, size_t>> layout();

  VoteModel(std::vector<float> weights, Learning learning);
  void set_weights(std::vector<float> weights);
  bool learns() const { return learning_ != Learning::kNone; }
  const std::vector<float>& weights() const { return weights_; }

  // A weight and the odds are relative to an abstention, which weighs 1 and wins when no vote is right.
  float weight(const VoterInputs& features) const;
  float log_odds(const CandidateInputs& inputs) const { return forward(inputs).log_odds; }

  // Each input is paired with the gradient of the loss by the logarithm of its weight or odds.
  struct Gradients {
    std::vector<std::pair<VoterInputs, float>> voters;
    std::vector<std::pair<CandidateInputs, float>> candidates;
  };
  static constexpr float kMinGradient = 0.002f;  // A smaller gradient is not worth the work of applying it.
  void learn(const VoterInputs& inputs, float gradient);
  void learn(const CandidateInputs& inputs, float gradient);

 private:
  using Layer = std::array<float, kHidden>;
  struct Pass {
    float log_odds;
    Layer hidden;
  };

  Pass forward(const CandidateInputs& inputs) const;
  void update(size_t index, float gradient, float rate);

  Learning learning_;
  std::vector<float> weights_, squares_;
};

}  // namespace agspec
