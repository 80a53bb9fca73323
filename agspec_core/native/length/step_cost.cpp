#include "length/step_cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace agspec {
namespace {

constexpr size_t kFirstTimings = 8;  // The fastest sets the unit: an engine's very first steps are slow.
constexpr double kMinPrice = 0.003;
constexpr double kContextUnit = 10'000;
constexpr double kDecay = 0.0005;       // A step, of each term but the constant.
constexpr double kConstantWalk = 0.01;  // A step, relative to its time. It absorbs a noisy machine.
constexpr double kAlwaysTrusted = 16, kTrustDecay = 0.002;
constexpr double kMeanRate = 0.02;
constexpr double kMaxSurprise = 2;  // In standard deviations. A pause says little about the price.
constexpr double kMinNoise = 1e-4, kMinTime = 0.05, kMinSavedFraction = 0.15;
constexpr double kPaceChange = 2;          // The factor by which timings must miss, several times in a row.
constexpr double kMinTrialFraction = 0.2;  // Of a step. A smaller cost is lost in the noise of one timing.
constexpr double kPause = 4, kMaxPauseFraction = 0.15;
constexpr uint32_t kMaxDoubtInterval = 1 << 14;
constexpr uint32_t kMinBareInterval = 32, kMaxBareInterval = 512;
constexpr uint32_t kBareSteps = 3;  // In a row, as the first after drafts is slower than plain decoding.
constexpr int kFastSurprises = 3, kSlowSurprises = 8;
constexpr uint32_t kMinPatience = 12, kMaxPatience = 192, kTrialTokens = 2;  // The last is for each request.

}  // namespace

StepCost::StepCost(Pricing pricing, std::vector<uint32_t> graph_sizes)
    : pricing_(pricing),
      graph_sizes_(std::move(graph_sizes)),
      patience_(kMinPatience),
      bare_interval_(kMinBareInterval) {
  std::ranges::sort(graph_sizes_);
}

double StepCost::padded(double tokens) const {
  auto size = std::ranges::lower_bound(graph_sizes_, tokens);
  return size == graph_sizes_.end() ? tokens : *size;
}

// In a large batch, no single request or token is much of a step.
double StepCost::prior_variance(size_t term, double requests) {
  double fraction = std::min(0.1, 0.3 / requests);
  bool is_for_batch = term == kContext || term == kStaysBare || term == kAnyDraft;
  double deviation = term == kConstant         ? 0.5
                     : is_for_batch            ? 0.1
                     : term == kDraftedContext ? std::min(0.005, fraction / 10)
                     : term < kFirstKnot       ? fraction
                                               : std::min(0.015, fraction / 3);
  return deviation * deviation;
}

StepCost::Terms StepCost::terms(const Timing& batch) const {
  double requests = batch.requests, drafted = batch.drafted_tokens, tokens = padded(requests + drafted);
  Terms terms = {1,
                 requests,
                 batch.context_tokens / kContextUnit,
                 drafted == 0 && !batch.follows_drafts ? 1.0 : 0.0,
                 std::min(drafted, 1.0),
                 double(batch.drafting_requests),
                 tokens - requests,
                 graph_sizes_.empty() ? 0 : drafted,
                 drafted * (batch.drafted_context ? batch.drafted_context : batch.mean_context()) / kContextUnit};
  for (size_t k = 0; k < kKnots.size(); ++k) terms[kFirstKnot + k] = std::max(0.0, tokens - kKnots[k]);
  return terms;
}

double StepCost::time(const Timing& batch) const {
  return std::inner_product(means_.begin(), means_.end(), terms(batch).begin(), 0.0);
}

double StepCost::bare_time(const Timing& batch) const {
  return std::max(time({0, batch.requests, 0, 0, batch.context_tokens, batch.follows_drafts}), kMinTime);
}

double StepCost::slope(double tokens) const {
  double slope = means_[kDrafted];
  for (size_t k = 0; k < kKnots.size() && kKnots[k] <= tokens; ++k) slope += means_[kFirstKnot + k];
  return slope;
}

double StepCost::unpadded_time() const {
  return std::max(0.0, means_[kUnpadded]) + means_[kDraftedContext] * batch_.mean_context() / kContextUnit;
}

double StepCost::surcharge(size_t context) const {
  if (is_guessing()) return 0;
  return std::max(0.0, means_[kDraftedContext]) * (context - batch_.mean_context()) / kContextUnit / request_time_;
}

double StepCost::smooth_price(size_t drafted) const {
  return std::max((slope(double(batch_.requests) + drafted) + unpadded_time()) / request_time_, kMinPrice);
}

// The token that needs the next graph pays for all of its padding.
double StepCost::price_after(size_t drafted) const {
  if (is_guessing()) return usual_price();
  double tokens = double(batch_.requests) + drafted;
  double time = slope(padded(tokens)) * (padded(tokens + 1) - padded(tokens)) + unpadded_time();
  return std::max((time + (drafted == 0 ? std::max(0.0, means_[kAnyDraft]) : 0)) / request_time_, kMinPrice);
}

double StepCost::usual_price() const {
  if (!has_prices()) return pricing_.price;
  constexpr int kSamples = 8;
  double total = 0;
  for (int i = 0; i < kSamples; ++i) total += smooth_price(1 + static_cast<size_t>(mean_drafted_ * i / kSamples));
  return is_on_trial() ? std::min(total / kSamples, pricing_.price) : total / kSamples;
}

uint32_t StepCost::trusted_tokens() const {
  if (!pricing_.fitted || batch_.requests == 0) return UINT32_MAX;
  double trusted = std::min(kAlwaysTrusted + 2 * most_drafted_, 1e6);
  return static_cast<uint32_t>(is_on_trial() ? std::min(trusted, 1.0 * kTrialTokens * batch_.requests) : trusted);
}

// Also keeps the counts that this takes.
bool StepCost::contradicts(const Timing& timing) {
  bool was_trial = is_on_trial() && timing.drafted_tokens > 0;
  if (was_trial) patience_ = std::min(2 * patience_, kMaxPatience);
  dry_steps_ = was_trial || (timing.drafted_tokens > 0 && timing.micros > 0) ? 0 : std::min(dry_steps_ + 1, patience_);
  if (timing.micros == 0) return false;

  double taken = timing.micros / unit_micros_, predicted = std::max(time(timing), kMinTime);
  int direction = taken > predicted * kPaceChange ? 1 : taken < predicted / kPaceChange ? -1 : 0;
  surprises_ = direction * surprises_ > 0 ? surprises_ + direction : direction;
  double bare = bare_time(timing), extra = predicted - bare;
  bool was_too_dear = was_trial && extra > kMinTrialFraction * bare && taken - bare < extra / kPaceChange;
  // Steps that seemed to cost that much are now avoided, so only a new fit can show if they were just compiling.
  bool is_in_doubt = steps_to_doubt_ > 0 && --steps_to_doubt_ == 0 && mean_drafted_ > timing.requests;
  if (is_in_doubt) doubt_interval_ = std::min(4 * doubt_interval_, kMaxDoubtInterval);
  return was_too_dear || is_in_doubt || surprises_ <= -kFastSurprises || surprises_ >= kSlowSurprises;
}

void StepCost::forget() {
  first_timings_.clear();
  means_ = {};
  covariances_ = {};
  unit_micros_ = mean_drafted_ = most_drafted_ = pause_fraction_ = 0;
  saved_time_ = request_time_ = 1;
  noise_ = kFirstNoise;
  surprises_ = dry_steps_ = steps_to_doubt_ = 0;
  patience_ = kMinPatience;
  wet_steps_ = bare_steps_left_ = 0;
  bare_interval_ = kMinBareInterval;
}

void StepCost::seed(std::vector<Timing> timings) {
  std::erase_if(timings, [](const Timing& timing) { return timing.micros == 0 || timing.requests == 0; });
  if (timings.size() < kFirstTimings) return;
  first_timings_ = std::move(timings);
  batch_.requests = 1;
  start();
  request_time_ = saved_time_ = bare_time(batch_);
}

void StepCost::observe(Timing timing) {
  if (timing.requests == 0) return;
  // Means over the old batch say little about one of another size.
  double change = std::abs(1.0 * timing.requests - batch_.requests) / std::max(timing.requests, batch_.requests);
  double rate = std::max(kMeanRate, change);
  timing.follows_drafts = batch_.drafted_tokens > 0;
  batch_ = timing;
  if (bare_steps_left_ > 0) --bare_steps_left_;
  if (timing.drafted_tokens == 0)
    wet_steps_ = 0;
  else if (timing.micros > 0)
    ++wet_steps_;
  if (has_prices() && wet_steps_ >= bare_interval_) {
    wet_steps_ = 0;
    bare_steps_left_ = kBareSteps;
    bare_interval_ = std::min(2 * bare_interval_, kMaxBareInterval);
  }
  if (unit_micros_ > 0 && contradicts(timing)) forget();
  if (timing.micros > 0 && unit_micros_ > 0) {
    fit(timing);
  } else if (timing.micros > 0) {
    first_timings_.push_back(timing);
    if (first_timings_.size() == kFirstTimings) {
      std::ranges::sort(first_timings_, {}, &Timing::micros);
      start();
    }
  }
  if (unit_micros_ == 0) return;

  double drafted = timing.drafted_tokens, whole = std::max(time(timing), kMinTime);
  double saved = whole - std::max(0.0, slope(timing.requests + drafted) + unpadded_time()) * drafted;
  saved = std::min(saved, bare_time(timing));  // Or the overhead of drafting would make drafts look worth more.
  mean_drafted_ += rate * (drafted - mean_drafted_);
  saved_time_ += rate * (std::max(saved, kMinSavedFraction * whole) - saved_time_);
  request_time_ = saved_time_ / timing.requests;
}

void StepCost::start() {
  unit_micros_ = std::ranges::min(first_timings_, {}, &Timing::micros).micros;
  means_[kConstant] = 1;
  for (size_t term = 0; term < kTermCount; ++term) covariances_[term][term] = prior_variance(term, batch_.requests);
  for (const Timing& timing : first_timings_) fit(timing);
}

void StepCost::fit(const Timing& timing) {
  // While they are rare, such steps are pauses. If they go on, they are what drafts cost.
  bool is_pause = timing.micros / unit_micros_ > kPause * std::max(time(timing), bare_time(timing));
  pause_fraction_ += kMeanRate * (is_pause - pause_fraction_);
  if (is_pause && pause_fraction_ < kMaxPauseFraction) return;
  if (is_pause) steps_to_doubt_ = doubt_interval_;

  most_drafted_ = std::max<double>(timing.drafted_tokens, most_drafted_ * (1 - kTrustDecay));
  auto kept = [](size_t term) { return term == kConstant ? 1 : 1 - kDecay; };
  double level = bare_time(timing);
  for (size_t i = 0; i < kTermCount; ++i) {
    means_[i] *= kept(i);
    for (size_t j = 0; j < kTermCount; ++j) covariances_[i][j] *= kept(i) * kept(j);
    covariances_[i][i] +=
        i == kConstant ? std::pow(kConstantWalk * level, 2) : 2 * kDecay * prior_variance(i, timing.requests / level);
  }

  Terms inputs = terms(timing), gains;
  for (size_t i = 0; i < kTermCount; ++i)
    gains[i] = std::inner_product(inputs.begin(), inputs.end(), covariances_[i].begin(), 0.0);
  double predicted = time(timing), scale = std::max(predicted, level);
  double variance =
      std::max(0.0, std::inner_product(inputs.begin(), inputs.end(), gains.begin(), 0.0)) + noise_ * scale * scale;
  double error = timing.micros / unit_micros_ - predicted, surprise = std::abs(error) / std::sqrt(variance);
  noise_ = std::clamp(noise_ * (1 + kMeanRate * (std::pow(std::min(surprise, kMaxSurprise), 2) - 0.8)), kMinNoise, 1.0);
  variance *= std::max(1.0, surprise / kMaxSurprise);
  for (size_t i = 0; i < kTermCount; ++i) {
    means_[i] += gains[i] * error / variance;
    for (size_t j = 0; j < kTermCount; ++j) covariances_[i][j] -= gains[i] * gains[j] / variance;
  }
}

}  // namespace agspec
