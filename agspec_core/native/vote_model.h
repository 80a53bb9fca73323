#pragma once

#include <array>
#include <cmath>

#include "text.h"

namespace agspec {

// Two small models that learn online, by AdaGrad. The first weighs each voter, log-linearly. The
// second, with one hidden layer, gives the chance that the winning token is right. Their inputs are
// bucket numbers that describe a match. None depends on a token's id, so the weights hold no text.
class VoteModel {
 public:
  static constexpr size_t kVoterInputs = 8, kVoterBuckets = 160;
  static constexpr size_t kChanceInputs = 16, kChanceBuckets = 16, kHidden = 24;

  struct Ballot {
    Token token;
    std::array<uint8_t, kVoterInputs> inputs;
  };
  struct Winner {
    std::array<uint8_t, kChanceInputs> inputs;
    float log_odds;  // From the vote alone.
  };

  static constexpr size_t kVoterWeights = 0;
  static constexpr size_t kDirectWeights = kVoterWeights + kVoterInputs * kVoterBuckets;
  static constexpr size_t kHiddenWeights = kDirectWeights + kChanceInputs * kChanceBuckets;
  static constexpr size_t kOddsWeights = kHiddenWeights + kChanceInputs * kChanceBuckets * kHidden;
  static constexpr size_t kOutputWeights = kOddsWeights + kHidden;
  static constexpr size_t kWeightCount = kOutputWeights + kHidden;

  // A larger `inertia` keeps the first updates smaller, as suits weights that are already trained.
  VoteModel(std::vector<float> weights, float inertia) : weights_(std::move(weights)), squares_(kWeightCount, inertia) {
    if (weights_.size() != kWeightCount) throw std::invalid_argument("the weights do not fit this release's model");
  }
  const std::vector<float>& weights() const { return weights_; }

  // Relative to an abstention, which weighs 1 and wins when no voter is right.
  float weight(const Ballot& ballot) const {
    float score = 0;
    for (size_t i = 0; i < kVoterInputs; ++i) score += weights_[kVoterWeights + i * kVoterBuckets + ballot.inputs[i]];
    return std::exp(std::clamp(score, -20.f, 20.f));
  }

  // `bias` is added to the log-odds.
  float chance(const Winner& winner, float bias) const { return forward(winner, bias).chance; }

  void learn_vote(std::span<const Ballot> ballots, Token truth) {
    thread_local std::vector<float> weights;
    weights.clear();
    float total = 1, right = 0;
    for (const Ballot& ballot : ballots) {
      total += weights.emplace_back(weight(ballot));
      if (ballot.token == truth) right += weights.back();
    }
    for (size_t b = 0; b < ballots.size(); ++b) {
      float gradient = weights[b] / total - (ballots[b].token == truth ? weights[b] / right : 0);
      if (std::abs(gradient) < 1e-3f) continue;
      for (size_t i = 0; i < kVoterInputs; ++i)
        update(kVoterWeights + i * kVoterBuckets + ballots[b].inputs[i], gradient, kVoterRate);
    }
  }

  // Returns the gradient for `bias`.
  float learn_chance(const Winner& winner, float bias, bool right) {
    auto [chance, hidden] = forward(winner, bias);
    float error = chance - right;
    Layer back;
    for (size_t h = 0; h < kHidden; ++h) back[h] = hidden[h] > 0 ? error * weights_[kOutputWeights + h] : 0;
    for (size_t h = 0; h < kHidden; ++h) update(kOutputWeights + h, error * hidden[h], kChanceRate);
    for (size_t h = 0; h < kHidden; ++h) update(kOddsWeights + h, back[h] * winner.log_odds * kOddsScale, kChanceRate);
    for (size_t i = 0; i < kChanceInputs; ++i) {
      size_t row = i * kChanceBuckets + winner.inputs[i];
      update(kDirectWeights + row, error, kChanceRate);
      for (size_t h = 0; h < kHidden; ++h) update(kHiddenWeights + row * kHidden + h, back[h], kChanceRate);
    }
    return error;
  }

 private:
  using Layer = std::array<float, kHidden>;
  struct Pass {
    float chance;
    Layer hidden;
  };
  static constexpr float kVoterRate = 0.15f, kChanceRate = 0.05f, kOddsScale = 0.25f;
  // Without a ceiling, AdaGrad would stop learning in a sidecar that runs for weeks.
  static constexpr float kMaxSquares = 1000;

  Pass forward(const Winner& winner, float bias) const {
    Layer hidden;
    float log_odds = winner.log_odds + bias;
    for (size_t h = 0; h < kHidden; ++h) hidden[h] = weights_[kOddsWeights + h] * winner.log_odds * kOddsScale;
    for (size_t i = 0; i < kChanceInputs; ++i) {
      size_t row = i * kChanceBuckets + winner.inputs[i];
      log_odds += weights_[kDirectWeights + row];
      for (size_t h = 0; h < kHidden; ++h) hidden[h] += weights_[kHiddenWeights + row * kHidden + h];
    }
    for (size_t h = 0; h < kHidden; ++h)
      log_odds += (hidden[h] = std::max(hidden[h], 0.f)) * weights_[kOutputWeights + h];
    return {1 / (1 + std::exp(-std::clamp(log_odds, -20.f, 20.f))), hidden};
  }

  void update(size_t index, float gradient, float rate) {
    float squares = squares_[index] + gradient * gradient;
    squares_[index] = squares = squares < kMaxSquares ? squares : kMaxSquares;
    weights_[index] -= rate * gradient / std::sqrt(squares);
  }

  std::vector<float> weights_, squares_;
};

}  // namespace agspec
