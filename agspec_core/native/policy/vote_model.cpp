#include "policy/vote_model.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace agspec {
namespace {

// These are the learning rates for weighing a voter (an earlier match of the context) and for scoring a candidate.
constexpr float kVoterRate = 0.1f;
constexpr float kCandidateRate = 0.04f;
constexpr float kOddsScale = 0.25f;
constexpr float kServingSquares = 5;  // AdaGrad's sums of squared gradients start here, so first updates are small.
constexpr float kTrainingSquares = 0.1f;
// Without a ceiling, AdaGrad would stop learning in a sidecar that runs for weeks.
constexpr float kMaxSquares = 1000;

// Left to itself, GCC adds up the hidden layer one float at a time.
using Four = float __attribute__((vector_size(4 * sizeof(float))));

}  // namespace

VoteModel::VoteModel(std::vector<float> weights, Learning learning)
    : learning_(learning),
      squares_(kWeightCount, learning == Learning::kTraining ? kTrainingSquares : kServingSquares) {
  set_weights(std::move(weights));
}

void VoteModel::set_weights(std::vector<float> weights) {
  if (weights.size() != kWeightCount || !std::ranges::all_of(weights, [](float each) { return std::abs(each) < 1e3f; }))
    throw std::invalid_argument("the weights do not fit this release's model");
  weights_ = std::move(weights);
}

std::vector<std::pair<std::string, size_t>> VoteModel::layout() {
  std::vector<std::pair<std::string, size_t>> blocks;
  for (std::string name : kVoterFeatureNames) blocks.emplace_back("voter." + name, kVoterBuckets);
  for (std::string name : kCountFeatureNames) blocks.emplace_back("count." + name, kVoterBuckets);
  for (std::string name : kCandidateFeatureNames) blocks.emplace_back("candidate." + name, kCandidateBuckets);
  blocks.emplace_back("hidden.vote_log_odds", kHidden);
  blocks.emplace_back("output", kHidden);
  for (std::string name : kCandidateFeatureNames) blocks.emplace_back("hidden." + name, kCandidateBuckets * kHidden);
  return blocks;
}

float VoteModel::weight(const VoterInputs& features) const {
  float score = 0;
  for (size_t i = 0; i < features.size(); ++i) score += weights_[features.weight_index(i)];
  return std::exp(std::clamp(score, -20.f, 20.f));
}

VoteModel::Pass VoteModel::forward(const CandidateInputs& inputs) const {
  Layer hidden;
  float log_odds = inputs.log_odds;
  for (size_t h = 0; h < kHidden; ++h) hidden[h] = weights_[kOddsWeights + h] * inputs.log_odds * kOddsScale;
  auto sums = std::bit_cast<std::array<Four, kHidden / 4>>(hidden);
  for (size_t i = 0; i < kCandidateFeatureCount; ++i) {
    size_t row = i * kCandidateBuckets + inputs.buckets[i];
    log_odds += weights_[kDirectWeights + row];
    const float* added = &weights_[kHiddenWeights + row * kHidden];
    for (Four& sum : sums) {
      Four four;
      std::memcpy(&four, added, sizeof four);
      sum += four;
      added += 4;
    }
  }
  hidden = std::bit_cast<Layer>(sums);
  for (float& value : hidden) value = value > 0 ? value : 0;
  for (size_t h = 0; h < kHidden; ++h) log_odds += hidden[h] * weights_[kOutputWeights + h];
  return {log_odds, hidden};
}

void VoteModel::learn(const VoterInputs& inputs, float gradient) {
  for (size_t i = 0; i < inputs.size(); ++i) update(inputs.weight_index(i), gradient, kVoterRate);
}

void VoteModel::learn(const CandidateInputs& inputs, float gradient) {
  Layer hidden = forward(inputs).hidden;
  Layer back;
  for (size_t h = 0; h < kHidden; ++h) back[h] = hidden[h] > 0 ? gradient * weights_[kOutputWeights + h] : 0;
  for (size_t h = 0; h < kHidden; ++h) update(kOutputWeights + h, gradient * hidden[h], kCandidateRate);
  for (size_t h = 0; h < kHidden; ++h) update(kOddsWeights + h, back[h] * inputs.log_odds * kOddsScale, kCandidateRate);
  for (size_t i = 0; i < kCandidateFeatureCount; ++i) {
    size_t row = i * kCandidateBuckets + inputs.buckets[i];
    update(kDirectWeights + row, gradient, kCandidateRate);
    if (learning_ != Learning::kTraining) continue;
    for (size_t h = 0; h < kHidden; ++h) update(kHiddenWeights + row * kHidden + h, back[h], kCandidateRate);
  }
}

inline void VoteModel::update(size_t index, float gradient, float rate) {
  float squares = squares_[index] + gradient * gradient;
  squares = squares < kMaxSquares ? squares : kMaxSquares;
  squares_[index] = squares;
  weights_[index] -= rate * gradient / std::sqrt(squares);
}

}  // namespace agspec
