#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace agspec {

// What verifying a drafted token costs, as a share of one request's step.
struct Pricing {
  double price = 0;
  bool fitted = false;  // If so, `price` serves only until the engine has reported some timings.
};

// StepTiming in engine.proto.
struct Timing {
  uint32_t micros = 0, requests = 0, drafting_requests = 0, drafted_tokens = 0, context_tokens = 0;
};

// One engine's step time as a function of its batch, tracked by a Kalman filter.
//
// The time is a constant, plus terms for the requests, their context, having any draft, each draft,
// and the tokens drafted, whose cost may change at each of kKnots tokens in the step: a GPU's first hundred are
// nearly free. Terms that get no data decay to zero, so a price that stopped all drafts is tried again.
class StepCost {
 public:
  explicit StepCost(Pricing pricing) : pricing_(pricing) {}

  // The next step is taken to have a batch like this one's.
  void observe(Timing timing);

  // The price of one more token in a step that drafts `drafted` already.
  double price_after(size_t drafted) const;
  // What a request pays for having a draft at all: attention takes a slower path for several tokens.
  double entry_price() const { return std::max(0.0, means_[kDrafting]) / request_time_; }
  // The mean price of the tokens in a recent step.
  double usual_price() const;
  // The most tokens that a step should draft. The fit says little about steps far beyond those it has
  // seen, and one wrong guess in a large batch can take seconds.
  uint32_t trusted_tokens() const;

 private:
  static constexpr std::array<double, 9> kKnots = {8, 16, 32, 64, 128, 256, 512, 1024, 2048};
  enum Term {
    kConstant,
    kRequests,
    kContext,
    kAnyDraft,
    kDrafting,
    kDrafted,
    kFirstKnot,
    kTermCount = kFirstKnot + kKnots.size()
  };
  using Terms = std::array<double, kTermCount>;

  static double prior_variance(size_t term, double requests);
  static Terms terms(const Timing& batch);
  double time(const Timing& batch) const;
  double bare_time(const Timing& batch) const;
  double slope(double tokens) const;
  void start();
  void fit(const Timing& timing);

  const Pricing pricing_;
  std::vector<Timing> first_timings_;
  double unit_micros_ = 0;  // Times are in this unit. Zero until the filter starts.
  Terms means_{};
  std::array<Terms, kTermCount> covariances_{};
  double noise_ = 0.01;  // The variance of a timing, relative to its square.
  Timing batch_;
  double mean_drafted_ = 0, most_drafted_ = 0;
  double saved_time_ = 1;    // By one step fewer, at the same drafted total.
  double request_time_ = 1;  // The same for one request.
};

}  // namespace agspec
