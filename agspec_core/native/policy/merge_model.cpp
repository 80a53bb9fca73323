#include "policy/merge_model.h"

#include <cmath>
#include <numeric>

namespace agspec {
namespace {

constexpr float kRate = 0.25f;
constexpr float kFirstSquares = 1;
// This ceiling on AdaGrad's sums lets the model follow a change of drafter or of traffic.
constexpr float kMaxMergeSquares = 400;

float log_odds(float chance) {
  chance = std::clamp(chance, 0.002f, 0.998f);
  return std::log(chance / (1 - chance));
}

}  // namespace

// The initial weights, ordered as in `features`, are guesses: agreement is strong evidence, and depth hurts a drafter.
MergeModel::MergeModel(bool learns) : learns_(learns) {
  proposed_[kAgree].weights = {2.5f, 1.2f, -0.5f, 0, 0};
  proposed_[kDisagree].weights = {0.5f, -0.4f, -0.8f, 0, 1};
  proposed_[kRetrievalSilent].weights = {0.7f, 0, -0.8f, 0, 0};
  retrieved_.weights = {-1.5f, 1.8f, 0.5f, 0, 0};
  for (Regression& each : proposed_) each.squares.fill(kFirstSquares);
  retrieved_.squares.fill(kFirstSquares);
}

MergeModel::Vector MergeModel::features(const Evidence& evidence) {
  float sureness = evidence.kind == kRetrievalSilent ? 0 : log_odds(evidence.winner_chance) / 2;
  return {1, sureness, std::min(evidence.depth, 16u) / 4.f, float(evidence.depth == 0),
          std::sqrt(evidence.proposed_chance)};
}

// Each regression gives its token's odds against the case that neither token is right.
MergeModel::Chances MergeModel::chances(const Evidence& evidence) const {
  Vector inputs = features(evidence);
  auto odds = [&](const Regression& each) {
    return std::exp(std::clamp(std::inner_product(inputs.begin(), inputs.end(), each.weights.begin(), 0.f), -9.f, 9.f));
  };
  float proposed = odds(proposed_[evidence.kind]);
  float retrieved = evidence.kind == kDisagree ? odds(retrieved_) : 0;
  return {proposed / (1 + proposed + retrieved), retrieved / (1 + proposed + retrieved)};
}

void MergeModel::learn(const Evidence& evidence, bool proposed_was_right, bool retrieved_was_right) {
  if (!learns_) return;
  Vector inputs = features(evidence);
  auto update = [&](Regression& each, float error) {
    for (size_t i = 0; i < kFeatures; ++i) {
      float gradient = error * inputs[i];
      each.squares[i] = std::min(each.squares[i] + gradient * gradient, kMaxMergeSquares);
      each.weights[i] -= kRate * gradient / std::sqrt(each.squares[i]);
    }
  };
  Chances given = chances(evidence);
  update(proposed_[evidence.kind], given.proposed - proposed_was_right);
  if (evidence.kind == kDisagree) update(retrieved_, given.retrieved - retrieved_was_right);
}

}  // namespace agspec
