#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace agspec {

// What verifying a drafted token costs, as a fraction of one request's step.
struct Pricing {
  double price = 0;
  bool fitted = false;  // If so, `price` serves only until the engine has reported some timings.
};

// StepTiming in engine.proto.
struct Timing {
  uint32_t micros = 0, requests = 0, drafting_requests = 0, drafted_tokens = 0, context_tokens = 0;
  bool follows_drafts = false;  // StepCost fills it in.
  double drafted_context = 0;   // The mean context of the drafted tokens. Zero: that of the requests.

  double mean_context() const { return requests ? double(context_tokens) / requests : 0; }
};

// One engine's step time as a function of its batch, tracked by a Kalman filter.
//
// The time is a constant, plus terms for the requests, their context, a second step in a row without drafts, having any
// draft, each draft, the tokens drafted times their context, and the tokens drafted, whose cost may change at each of
// kKnots tokens in the step: a GPU's first hundred are nearly free. An engine that replays graphs pads each step to a
// graph's size, and the padding counts as tokens. A real token may cost more than padding does, as it loads experts.
//
// A wrong price could stop all drafts, and with them the data that would correct it. So the fit starts afresh
// when the engine's pace changes, as after a warm-up, and when a trial draft turns out far cheaper than it said.
class StepCost {
 public:
  explicit StepCost(Pricing pricing, std::vector<uint32_t> graph_sizes = {});

  // Starts the fit from steps that the engine timed before it served.
  void seed(std::vector<Timing> timings);
  // The next step is taken to have a batch like this one's.
  void observe(Timing timing);

  // The price of one more token in a step that drafts `drafted` already.
  double price_after(size_t drafted) const;
  // What a request pays for having a draft at all: attention takes a slower path for several tokens.
  double entry_price() const { return is_guessing() ? 0 : std::max(0.0, means_[kDrafting]) / request_time_; }
  // What each token costs beyond those prices in a request of this length. Below zero in a short one.
  double surcharge(size_t context) const;
  // How many requests the next step is taken to have.
  uint32_t requests() const { return batch_.requests; }
  // The mean price of the tokens in a recent step.
  double usual_price() const;
  // The most tokens that a step should draft. The fit says little about steps far beyond those it has
  // seen, and one wrong guess in a large batch can take seconds.
  uint32_t trusted_tokens() const;
  // Whether the next step should go without drafts. A busy engine has no such step by itself, and without one the fit
  // must guess what plain decoding takes, on which the prices rest.
  bool wants_bare_step() const { return bare_steps_left_ > 0; }

 private:
  static constexpr std::array<double, 9> kKnots = {8, 16, 32, 64, 128, 256, 512, 1024, 2048};
  static constexpr double kFirstNoise = 0.01;
  enum Term {
    kConstant,
    kRequests,
    kContext,
    kStaysBare,  // As a rule below zero. Kept apart so that the cost of changing over is no part of a draft's price.
    kAnyDraft,
    kDrafting,
    kDrafted,
    kUnpadded,
    kDraftedContext,  // Each drafted token attends to its request's whole context. With MLA that is most of its cost.
    kFirstKnot,
    kTermCount = kFirstKnot + kKnots.size()
  };
  using Terms = std::array<double, kTermCount>;

  static double prior_variance(size_t term, double requests);
  // Whether prices come from `pricing_`: before there is a fit, and for a trial draft.
  bool is_guessing() const { return !has_prices() || is_on_trial(); }
  bool has_prices() const { return pricing_.fitted && unit_micros_ > 0; }
  bool is_on_trial() const { return pricing_.fitted && dry_steps_ >= patience_; }
  double padded(double tokens) const;
  Terms terms(const Timing& batch) const;
  double time(const Timing& batch) const;
  double bare_time(const Timing& batch) const;
  double slope(double tokens) const;
  double unpadded_time() const;
  double smooth_price(size_t drafted) const;
  bool contradicts(const Timing& timing);
  void forget();
  void start();
  void fit(const Timing& timing);

  const Pricing pricing_;
  std::vector<uint32_t> graph_sizes_;  // Sorted.
  std::vector<Timing> first_timings_;
  double unit_micros_ = 0;  // Times are in this unit. Zero until the filter starts.
  Terms means_{};
  std::array<Terms, kTermCount> covariances_{};
  double noise_ = kFirstNoise;  // The variance of a timing, relative to its square.
  Timing batch_;
  double mean_drafted_ = 0, most_drafted_ = 0, pause_fraction_ = 0;
  int surprises_ = 0;                  // Timings in a row that were far slower (above 0) or faster than predicted.
  uint32_t dry_steps_ = 0, patience_;  // Steps since one with drafts was timed, and how many may pass before a trial.
  uint32_t wet_steps_ = 0, bare_interval_;  // Steps since one without drafts, and how many may pass.
  uint32_t bare_steps_left_ = 0;
  uint32_t steps_to_doubt_ = 0, doubt_interval_ = 128;
  double saved_time_ = 1;    // By one step fewer, at the same drafted total.
  double request_time_ = 1;  // The same for one request.
};

}  // namespace agspec
