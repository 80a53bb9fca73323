#include "vote_model.h"

#include <cmath>

namespace agspec {
namespace {

constexpr float kBallotRate = 0.1f, kFinalistRate = 0.04f, kOddsScale = 0.25f;
constexpr float kMinGradient = 0.002f;
constexpr float kServingSquares = 5, kTrainingSquares = 0.1f;
// Without a ceiling, AdaGrad would stop learning in a sidecar that runs for weeks.
constexpr float kMaxSquares = 1000;

}  // namespace

VoteModel::VoteModel(std::vector<float> weights, Learning learning)
    : learning_(learning),
      weights_(std::move(weights)),
      squares_(kWeightCount, learning == Learning::kTraining ? kTrainingSquares : kServingSquares) {
  if (weights_.size() != kWeightCount) throw std::invalid_argument("the weights do not fit this release's model");
}

float VoteModel::weight(const Ballot& ballot) const {
  float score = 0;
  for (size_t i = 0; i < kBallotInputs; ++i) score += weights_[i * kBallotBuckets + ballot[i]];
  return std::exp(std::clamp(score, -20.f, 20.f));
}

VoteModel::Pass VoteModel::forward(const Finalist& finalist) const {
  Layer hidden;
  float log_odds = finalist.log_odds;
  for (size_t h = 0; h < kHidden; ++h) hidden[h] = weights_[kOddsWeights + h] * finalist.log_odds * kOddsScale;
  for (size_t i = 0; i < kFinalistInputs; ++i) {
    size_t row = i * kFinalistBuckets + finalist.inputs[i];
    log_odds += weights_[kDirectWeights + row];
    for (size_t h = 0; h < kHidden; ++h) hidden[h] += weights_[kHiddenWeights + row * kHidden + h];
  }
  for (float& value : hidden) value = value > 0 ? value : 0;
  for (size_t h = 0; h < kHidden; ++h) log_odds += hidden[h] * weights_[kOutputWeights + h];
  return {log_odds, hidden};
}

void VoteModel::note(const Ballot& ballot, float gradient) {
  if (learning_ != Learning::kNone && std::abs(gradient) > kMinGradient) ballot_notes_.emplace_back(ballot, gradient);
}

void VoteModel::note(const Finalist& finalist, float gradient) {
  if (learning_ != Learning::kNone && std::abs(gradient) > kMinGradient)
    finalist_notes_.emplace_back(finalist, gradient);
}

void VoteModel::study() {
  for (const auto& [ballot, gradient] : ballot_notes_)
    for (size_t i = 0; i < kBallotInputs; ++i) update(i * kBallotBuckets + ballot[i], gradient, kBallotRate);
  for (const auto& [finalist, gradient] : finalist_notes_) learn(finalist, gradient);
  ballot_notes_.clear(), finalist_notes_.clear();
}

void VoteModel::learn(const Finalist& finalist, float gradient) {
  Layer hidden = forward(finalist).hidden, back;
  for (size_t h = 0; h < kHidden; ++h) back[h] = hidden[h] > 0 ? gradient * weights_[kOutputWeights + h] : 0;
  for (size_t h = 0; h < kHidden; ++h) update(kOutputWeights + h, gradient * hidden[h], kFinalistRate);
  for (size_t h = 0; h < kHidden; ++h)
    update(kOddsWeights + h, back[h] * finalist.log_odds * kOddsScale, kFinalistRate);
  for (size_t i = 0; i < kFinalistInputs; ++i) {
    size_t row = i * kFinalistBuckets + finalist.inputs[i];
    update(kDirectWeights + row, gradient, kFinalistRate);
    if (learning_ != Learning::kTraining) continue;
    for (size_t h = 0; h < kHidden; ++h) update(kHiddenWeights + row * kHidden + h, back[h], kFinalistRate);
  }
}

inline void VoteModel::update(size_t index, float gradient, float rate) {
  float squares = squares_[index] + gradient * gradient;
  squares_[index] = squares = squares < kMaxSquares ? squares : kMaxSquares;
  weights_[index] -= rate * gradient / std::sqrt(squares);
}

}  // namespace agspec
