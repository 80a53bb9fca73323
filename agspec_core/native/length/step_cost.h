#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace agspec {

// The price is what verifying a drafted token costs, as a fraction of one request's step.
struct Pricing {
  double price = 0;
  bool fitted = false;  // If set, the price is fitted to the engine's timings, and `price` serves until then.
};

// This mirrors StepTiming in engine.proto.
struct Timing {
  uint32_t micros = 0;
  uint32_t requests = 0;
  uint32_t drafting_requests = 0;
  uint32_t drafted_tokens = 0;
  uint32_t context_tokens = 0;
  double drafted_context = 0;  // This is the drafted tokens' mean context, or zero to use the requests' mean.

  double mean_context() const { return requests ? double(context_tokens) / requests : 0; }
};

// Models one engine's step time as a function of its batch, with a Kalman filter.
//
// The time is a constant plus the terms that `Term` lists. A drafted token's cost may change or jump at each of kKnots
// tokens in the step, since a GPU's first hundred are nearly free. An engine that replays graphs pads each step to a
// graph's size, and the padding counts as tokens. A real token may cost more than padding, as it loads experts.
//
// A wrong price could stop all drafts, and with them the timings that would correct the price. So costs fade unless
// timings confirm them, and the fit starts afresh when the engine's pace changes, as after a warm-up. The vLLM
// plugin, not this class, decides whether drafts pay at all.
class StepCost {
 public:
  explicit StepCost(Pricing pricing, std::vector<uint32_t> graph_sizes = {});

  // Starts the fit from steps that the engine timed before it served.
  void seed(std::vector<Timing> timings);
  // Learns from a step's timing, and assumes that the next step has a similar batch.
  void observe(Timing timing);

  // Returns the price of one more token in a step that drafts `drafted` already.
  double price_after(size_t drafted) const;
  // A request pays this price for having a draft at all, as attention takes a slower path for several tokens.
  double entry_price() const { return has_prices() ? cost_of(kDrafting) / request_time() : 0; }
  // Returns what each token costs extra in a request of this length. A shorter request than the mean gets a discount.
  double surcharge(size_t context) const;
  // Returns how many requests the next step is assumed to have.
  uint32_t requests() const { return batch_.requests; }
  // Returns the mean price of the tokens in a recent step.
  double usual_price() const;
  // Returns the most tokens that a step should draft. The fit says little about steps far larger than it has seen, and
  // one wrong guess in a large batch can take seconds.
  uint32_t trusted_tokens() const;

 private:
  static constexpr std::array<double, 9> kKnots = {8, 16, 32, 64, 128, 256, 512, 1024, 2048};
  // `prior_variance` relies on the order: costs of the batch, then of each request, then of each token.
  enum Term {
    kConstant,
    kContext,
    kAnyDraft,
    kAnyDraftContext,  // Some attention kernels split a long context only in a step without drafts.
    kFirstJump,        // The time may jump at each knot, as kernels work in tiles.
    kRequests = kFirstJump + kKnots.size(),
    kDrafting,        // This term counts the requests that have a draft.
    kUnpadded,        // This term counts the drafted tokens without padding, if the engine pads.
    kDrafted,         // This term counts the drafted tokens and the padding.
    kDraftedContext,  // Each drafted token attends to its request's whole context. With MLA that is most of its cost.
    kFirstKnot,
    kTermCount = kFirstKnot + kKnots.size()
  };
  using Terms = std::array<double, kTermCount>;

  // A change of the engine's pace resets all of these fields.
  struct Fit {
    std::vector<Timing> first_timings;
    double unit_micros = 0;  // Times are in this unit, which is zero until the filter starts.
    Terms means{};
    std::array<Terms, kTermCount> covariances{};
    double noise = 0.01;  // A timing's variance is this fraction of its square.
    double mean_drafted = 0;
    double most_drafted = 0;
    double saved_time = 1;  // One step fewer, with as many tokens drafted in all, saves this time.
    uint64_t steps = 0;
    int surprises = 0;  // This many timings in a row were far slower (above 0) or faster (below 0) than predicted.
  };

  static double prior_variance(size_t term, double requests);
  bool has_fit() const { return fit_.unit_micros > 0; }
  bool has_prices() const { return pricing_.fitted && has_fit(); }
  double cost_of(size_t term) const { return std::max(0.0, fit_.means[term]); }
  double request_time() const { return fit_.saved_time / batch_.requests; }
  double padded(double tokens) const;
  Terms terms(const Timing& batch) const;
  double time(const Timing& batch) const;
  double bare_time(const Timing& batch) const;  // Predicts the batch's time without its drafts.
  double slope(double tokens) const;            // Returns the time of one more token in a step of `tokens`.
  double unpadded_time() const;
  double first_draft_time() const;
  void start();
  void fade(double rate);
  // Runs the filter's update, in which the timing counts as at most `longest` times `unit_micros`.
  void update(const Timing& timing, double longest);

  const Pricing pricing_;
  std::vector<uint32_t> graph_sizes_;  // The sizes ascend.
  Timing batch_;
  Fit fit_;
};

}  // namespace agspec
