#include "length/step_cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace agspec {
namespace {

// A fit starts from this many timings. The fastest sets the unit, as an engine's very first steps are slow.
constexpr size_t kFirstTimings = 8;
// No token is free, or a draft would run on however unlikely it had become.
constexpr double kMinPrice = 0.003;
// At least this fraction of a step is put down to work other than drafts, which keeps the prices finite.
constexpr double kMinTime = 0.1;
// Before any timing, each cost has this standard deviation, as a fraction of a step.
constexpr double kPriorCost = 0.1;
// The prior deviations of a per-request or per-token cost add up to at most this over a batch's requests.
constexpr double kMostOfAStep = 1;
// A change in a cost, with context or at a knot, has this fraction of the cost's own prior deviation.
constexpr double kPriorBend = 0.15;
// Context is counted in units of this many tokens, so that its terms are about as large as the other terms.
constexpr double kContextUnit = 10'000;
// A settled fit forgets this fraction at each step, so its memory is 2,000 steps.
constexpr double kFade = 0.0005;
// The constant may wander by this fraction of a step's time at each step, which absorbs a noisy machine.
constexpr double kConstantWalk = 0.01;
// Running means move at this rate, so their memory is 50 steps.
constexpr double kMeanRate = 0.02;
// A step that differs from the fit by more than this factor means that the engine stalled or changed its pace.
constexpr double kSurprise = 2;
// A step may draft this many tokens more than twice the most that a recent step drafted.
constexpr double kAlwaysTrusted = 16;

}  // namespace

StepCost::StepCost(Pricing pricing, std::vector<uint32_t> graph_sizes)
    : pricing_(pricing), graph_sizes_(std::move(graph_sizes)) {
  std::ranges::sort(graph_sizes_);
}

double StepCost::padded(double tokens) const {
  auto size = std::ranges::lower_bound(graph_sizes_, tokens);
  return size == graph_sizes_.end() ? tokens : *size;
}

// In a large batch, no single request or token is much of a step.
double StepCost::prior_variance(size_t term, double requests) {
  double deviation = term == kConstant ? 1 / kSurprise : kPriorCost;
  if (term >= kRequests) deviation = std::min(deviation, kMostOfAStep / requests);
  if (term >= kDraftedContext || term == kAnyDraftContext) deviation *= kPriorBend;
  return deviation * deviation;
}

StepCost::Terms StepCost::terms(const Timing& batch) const {
  double requests = batch.requests;
  double drafted = batch.drafted_tokens;
  double tokens = padded(requests + drafted);
  Terms terms;
  terms[kConstant] = 1;
  terms[kContext] = batch.context_tokens / kContextUnit;
  terms[kAnyDraft] = drafted > 0;
  terms[kAnyDraftContext] = drafted > 0 ? batch.mean_context() / kContextUnit : 0;
  terms[kRequests] = requests;
  terms[kDrafting] = batch.drafting_requests;
  terms[kUnpadded] = graph_sizes_.empty() ? 0 : drafted;
  terms[kDrafted] = tokens - requests;
  terms[kDraftedContext] =
      drafted * (batch.drafted_context ? batch.drafted_context : batch.mean_context()) / kContextUnit;
  for (size_t k = 0; k < kKnots.size(); ++k) {
    terms[kFirstJump + k] = tokens > kKnots[k];
    terms[kFirstKnot + k] = std::max(0.0, tokens - kKnots[k]);
  }
  return terms;
}

double StepCost::time(const Timing& batch) const {
  return std::max(std::inner_product(fit_.means.begin(), fit_.means.end(), terms(batch).begin(), 0.0), kMinTime);
}

double StepCost::bare_time(const Timing& batch) const { return time({0, batch.requests, 0, 0, batch.context_tokens}); }

double StepCost::slope(double tokens) const {
  double slope = fit_.means[kDrafted];
  for (size_t k = 0; k < kKnots.size() && kKnots[k] <= tokens; ++k) slope += fit_.means[kFirstKnot + k];
  return slope;
}

double StepCost::unpadded_time() const {
  return cost_of(kUnpadded) + fit_.means[kDraftedContext] * batch_.mean_context() / kContextUnit;
}

double StepCost::first_draft_time() const {
  return std::max(0.0, fit_.means[kAnyDraft] + fit_.means[kAnyDraftContext] * batch_.mean_context() / kContextUnit);
}

double StepCost::surcharge(size_t context) const {
  if (!has_prices()) return 0;
  return cost_of(kDraftedContext) * (context - batch_.mean_context()) / kContextUnit / request_time();
}

// The token that needs the next graph pays for all of its padding.
double StepCost::price_after(size_t drafted) const {
  if (!has_prices()) return pricing_.price;
  double tokens = double(batch_.requests) + drafted;
  double time = slope(padded(tokens)) * (padded(tokens + 1) - padded(tokens)) + unpadded_time();
  for (size_t k = 0; k < kKnots.size(); ++k)
    if (padded(tokens) <= kKnots[k] && kKnots[k] < padded(tokens + 1)) time += cost_of(kFirstJump + k);
  return std::max((time + (drafted == 0 ? first_draft_time() : 0)) / request_time(), kMinPrice);
}

double StepCost::usual_price() const {
  if (!has_prices()) return pricing_.price;
  constexpr int kSamples = 8;
  double total = 0;
  for (int i = 0; i < kSamples; ++i) {
    double time = slope(batch_.requests + 1 + fit_.mean_drafted * i / kSamples) + unpadded_time();
    total += std::max(time / request_time(), kMinPrice);
  }
  return total / kSamples;
}

uint32_t StepCost::trusted_tokens() const {
  if (!pricing_.fitted || batch_.requests == 0) return UINT32_MAX;
  return static_cast<uint32_t>(std::min<double>(kAlwaysTrusted + 2 * fit_.most_drafted, UINT32_MAX));
}

void StepCost::seed(std::vector<Timing> timings) {
  std::erase_if(timings, [](const Timing& timing) { return timing.micros == 0 || timing.requests == 0; });
  if (timings.size() < kFirstTimings) return;
  batch_.requests = 1;
  fit_.first_timings = std::move(timings);
  start();
  fit_.saved_time = bare_time(batch_);
  fit_.steps = 1 / kFade;  // Seeded timings come after the warm-up, so the fit counts as settled.
}

void StepCost::observe(Timing timing) {
  if (timing.requests == 0) return;
  // Means over the old batch say little about one of another size.
  double change = std::abs(1.0 * timing.requests - batch_.requests) / std::max(timing.requests, batch_.requests);
  double rate = std::max(kMeanRate, change);
  batch_ = timing;
  if (timing.micros > 0 && has_fit()) {
    double miss = timing.micros / fit_.unit_micros / time(timing);
    int direction = (miss > kSurprise) - (miss < 1 / kSurprise);
    fit_.surprises = direction * fit_.surprises > 0 ? fit_.surprises + direction : direction;
    if (size_t(std::abs(fit_.surprises)) == kFirstTimings) fit_ = {};
  }
  if (has_fit()) {
    // A young fit fades faster, as a warm-up may have misled it. A step with drafts beside a prompt has no timing that
    // could confirm the costs, so that step fades nothing.
    if (timing.micros > 0 || timing.drafted_tokens == 0) {
      ++fit_.steps;
      fade(std::max(kFade, 1 / (1 / kMeanRate + fit_.steps)));
    }
    // A price far beyond any that could pay comes from bad timings, and stops the drafts that would correct it.
    if (usual_price() > kSurprise) fade(kMeanRate);
    if (timing.micros > 0) update(timing, kSurprise * time(timing));
  } else if (timing.micros > 0) {
    fit_.first_timings.push_back(timing);
    if (fit_.first_timings.size() == kFirstTimings) start();
  }
  if (!has_fit()) return;

  double drafted = timing.drafted_tokens;
  double whole = time(timing);
  double saved = whole - std::max(0.0, slope(timing.requests + drafted) + unpadded_time()) * drafted;
  saved = std::min(saved, bare_time(timing));  // Otherwise drafting's overhead would make drafts look worth more.
  fit_.mean_drafted += rate * (drafted - fit_.mean_drafted);
  fit_.saved_time += rate * (std::max(saved, kMinTime * whole) - fit_.saved_time);
}

void StepCost::start() {
  // The priors are fractions of a step of today's batch, so the short step of a smaller batch must not set the unit.
  fit_.unit_micros = INFINITY;
  for (const Timing& timing : fit_.first_timings) {
    double growth = std::max(1.0, double(batch_.requests) / timing.requests);
    fit_.unit_micros = std::min(fit_.unit_micros, timing.micros * growth);
  }
  fit_.means[kConstant] = 1;
  for (size_t term = 0; term < kTermCount; ++term) fit_.covariances[term][term] = prior_variance(term, batch_.requests);
  for (const Timing& timing : fit_.first_timings) update(timing, INFINITY);
}

// Every cost but the constant moves towards zero, and its variance grows. So a price that stops drafts falls until
// drafts are tried again.
void StepCost::fade(double rate) {
  auto kept = [&](size_t term) { return term == kConstant ? 1 : 1 - rate; };
  double level = bare_time(batch_);
  for (size_t i = 0; i < kTermCount; ++i) {
    fit_.means[i] *= kept(i);
    for (size_t j = 0; j < kTermCount; ++j) fit_.covariances[i][j] *= kept(i) * kept(j);
    double doubt =
        2 * kFade * prior_variance(i, batch_.requests / level) + std::pow(rate * fit_.means[i], 2) / kMeanRate;
    fit_.covariances[i][i] += i == kConstant ? std::pow(kConstantWalk * level, 2) : doubt;
  }
  fit_.means[kConstant] += level - bare_time(batch_);
  fit_.most_drafted *= 1 - rate;
}

void StepCost::update(const Timing& timing, double longest) {
  fit_.most_drafted = std::max<double>(timing.drafted_tokens, fit_.most_drafted);
  Terms inputs = terms(timing);
  Terms gains;
  for (size_t i = 0; i < kTermCount; ++i)
    gains[i] = std::inner_product(inputs.begin(), inputs.end(), fit_.covariances[i].begin(), 0.0);
  double predicted = time(timing);
  double error = std::min(timing.micros / fit_.unit_micros, longest) - predicted;
  double variance = std::max(0.0, std::inner_product(inputs.begin(), inputs.end(), gains.begin(), 0.0)) +
                    fit_.noise * predicted * predicted;
  // A miss of more than kSurprise standard deviations counts for less.
  double surprise = std::abs(error) / std::sqrt(variance);
  fit_.noise += kMeanRate * (std::min(std::pow(error / predicted, 2), kSurprise * kSurprise * fit_.noise) - fit_.noise);
  fit_.noise = std::max(fit_.noise, kConstantWalk * kConstantWalk);
  variance *= std::max(1.0, surprise / kSurprise);
  for (size_t i = 0; i < kTermCount; ++i) {
    fit_.means[i] += gains[i] * error / variance;
    for (size_t j = 0; j < kTermCount; ++j) fit_.covariances[i][j] -= gains[i] * gains[j] / variance;
  }
}

}  // namespace agspec
