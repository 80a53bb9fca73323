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
  double drafted_context = 0;  // The mean context of the drafted tokens. Zero: that of the requests.

  double mean_context() const { return requests ? double(context_tokens) / requests : 0; }
};

// One engine's step time as a function of its batch, tracked by a Kalman filter.
//
// The time is a constant, plus terms for the requests, their context, having any draft, that times the mean context,
// each draft, the tokens drafted times their context, and the tokens drafted, whose cost may change or jump at
// each of kKnots tokens in the step: a GPU's first hundred are nearly free. An engine that replays graphs pads each
// step to a graph's size, and the padding counts as tokens. A real token may cost more than padding does, as it loads
// experts.
//
// A wrong price could stop all drafts, and with them the data that would correct it. So costs fade unless timings
// keep them up, and the fit starts afresh when the engine's pace changes, as after a warm-up. Whether drafts pay at
// all is for the plugin's governor to find.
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
  double entry_price() const { return has_prices() ? cost_of(kDrafting) / request_time() : 0; }
  // What each token costs beyond those prices in a request of this length. Below zero in a short one.
  double surcharge(size_t context) const;
  // How many requests the next step is taken to have.
  uint32_t requests() const { return batch_.requests; }
  // The mean price of the tokens in a recent step.
  double usual_price() const;
  // The most tokens that a step should draft. The fit says little about steps far beyond those it has
  // seen, and one wrong guess in a large batch can take seconds.
  uint32_t trusted_tokens() const;

 private:
  static constexpr std::array<double, 9> kKnots = {8, 16, 32, 64, 128, 256, 512, 1024, 2048};
  // Of the batch, then of each request, then of each token.
  enum Term {
    kConstant,
    kContext,
    kAnyDraft,
    kAnyDraftContext,  // Some attention kernels split a long context only in a step without drafts.
    kFirstJump,        // At each knot, as kernels work in tiles.
    kRequests = kFirstJump + kKnots.size(),
    kDrafting,
    kUnpadded,
    kDrafted,
    kDraftedContext,  // Each drafted token attends to its request's whole context. With MLA that is most of its cost.
    kFirstKnot,
    kTermCount = kFirstKnot + kKnots.size()
  };
  using Terms = std::array<double, kTermCount>;

  // All that a change of pace makes void.
  struct Fit {
    std::vector<Timing> first_timings;
    double unit_micros = 0;  // Times are in this unit. Zero until the filter starts.
    Terms means{};
    std::array<Terms, kTermCount> covariances{};
    double noise = 0.01;  // The variance of a timing, relative to its square.
    double mean_drafted = 0, most_drafted = 0;
    double saved_time = 1;  // By one step fewer, at the same drafted total.
    uint64_t steps = 0;
    int surprises = 0;  // Timings in a row that were far slower (above 0) or faster than predicted.
  };

  static double prior_variance(size_t term, double requests);
  bool has_fit() const { return fit_.unit_micros > 0; }
  bool has_prices() const { return pricing_.fitted && has_fit(); }
  double cost_of(size_t term) const { return std::max(0.0, fit_.means[term]); }
  double request_time() const { return fit_.saved_time / batch_.requests; }
  double padded(double tokens) const;
  Terms terms(const Timing& batch) const;
  double time(const Timing& batch) const;
  double bare_time(const Timing& batch) const;
  double slope(double tokens) const;
  double unpadded_time() const;
  double first_draft_time() const;
  void start();
  void fade(double rate);
  // The timing counts as at most `longest`.
  void update(const Timing& timing, double longest);

  const Pricing pricing_;
  std::vector<uint32_t> graph_sizes_;  // Sorted.
  Timing batch_;
  Fit fit_;
};

}  // namespace agspec
