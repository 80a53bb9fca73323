#include "length/draft_lens.h"

#include <cmath>

namespace agspec {
namespace {

// A token past the prediction is right at the typical chance, or at the last token's if a limit cut the prediction.
constexpr float kTypicalChance = 0.45f;
constexpr float kMaxChance = 0.97f;
constexpr int kLanes = 4;  // Several running minima vectorise, where a single one would not.

// An offer lengthens the draft of the batch's request number `row` to `end` tokens.
struct Offer {
  float saving_per_token;
  uint32_t row, end;
};

// The offers follow the upper concave hull of the savings, so that each of a draft's offers is worse than the last.
// A request pays `entry_price`, a fraction of a step, for having a draft at all.
void add_offers(const Savings& savings, float entry_price, uint32_t row, std::vector<Offer>& offers) {
  size_t first_offer = offers.size();
  auto net = [&](uint32_t len) { return savings[len] - (len > 0 ? entry_price : 0); };
  for (uint32_t end = 1; end < savings.size(); ++end) {
    float per_token = net(end) - net(end - 1);
    while (offers.size() > first_offer && offers.back().saving_per_token <= per_token) {
      offers.pop_back();
      uint32_t start = offers.size() > first_offer ? offers.back().end : 0;
      per_token = (net(end) - net(start)) / (end - start);
    }
    offers.push_back({per_token, row, end});
  }
}

}  // namespace

// A "run" is the predicted tokens up to and including the first wrong one. The model's own token ends the run at the
// same place whatever is drafted, so a draft's length changes only how long the run takes.
//
// Let time_left[w] be the expected time, in steps, that the run still takes from a step that starts with w tokens
// written. That step belongs to the run only if all w predictions were right, which has the chance alive[w]. With a
// draft of n tokens it costs 1 + n * price, and the run's next step, if any, starts n + 1 tokens later. So:
//
//   time_left[w] = min over n in [0, known - w] of  alive[w] * (1 + n * price) + time_left[w + n + 1]
//
// The last term needs no factor, because every time_left already includes the chance of getting that far.
//
// The present step runs in any case. It leaves time_left[1] without a draft, and time_left[len + 1] with a draft of
// `len`, so the difference is that draft's saving. The caller subtracts the price of these `len` tokens.
//
// Past the `known` predictions, each token is taken to be right with one chance c, so a run that gets there has
// m = 1 / (1 - c) more tokens on average. The recurrence starts from the quicker of two ways to write them:
// - Without drafts, they take m = 1 + c / (1 - c) steps.
// - At k tokens a step, they take about m / k + 1/2 steps of about 1 + k * price each. The part of that product which
//   depends on k is m / k + k * price / 2: short drafts need more steps, and long ones waste half of the last draft.
//   Its minimum, at k = sqrt(2 * m / price), is sqrt(2 * price / (1 - c)). The other part, 1/2 + m * price, is
//   approximated by the one step that the run needs at least.
// One token later the outlook is the same but c times as likely, which gives time_left[known + 1].
void estimate_savings(std::span<const float> alive, size_t draft_len, bool goes_on, float price, Savings& savings) {
  size_t known = alive.size() - 1;
  if (draft_len == 0) return;
  thread_local std::vector<float> time_left;
  // The infinite padding lets the last lanes read past the longest draft.
  time_left.assign(known + 1 + kLanes, INFINITY);
  float chance = goes_on ? std::min(alive[known] / alive[known - 1], kMaxChance) : kTypicalChance;
  time_left[known] = alive[known] * (1 + std::min(chance / (1 - chance), std::sqrt(2 * price / (1 - chance))));
  time_left[known + 1] = time_left[known] * chance;
  for (size_t written = known; --written > 0;) {
    std::array<float, kLanes> best;
    best.fill(time_left[written + 1]);
    const float token_cost = alive[written] * price;
    const float* after = &time_left[written + 1];
    const int longest = static_cast<int>(known - written);
    for (int len = 1; len <= longest; len += kLanes)
      for (int lane = 0; lane < kLanes; ++lane)
        best[lane] = std::min(best[lane], token_cost * (len + lane) + after[len + lane]);
    time_left[written] = alive[written] + std::ranges::min(best);
  }
  for (size_t len = 0; len <= draft_len; ++len) savings.push_back(time_left[1] - time_left[len + 1]);
}

float divide_budget(std::span<const Savings* const> drafts, const StepCost& cost, uint32_t budget,
                    std::vector<uint32_t>& lens) {
  thread_local std::vector<Offer> offers;
  thread_local std::vector<uint32_t> taken;  // This lists the row of each token taken, the best token first.
  offers.clear();
  taken.clear();
  lens.assign(drafts.size(), 0);
  for (uint32_t row = 0; row < drafts.size(); ++row) add_offers(*drafts[row], cost.entry_price(), row, offers);
  std::ranges::stable_sort(offers, std::greater{}, &Offer::saving_per_token);

  // A first token can cost more than later ones, so the best total may lie beyond a loss.
  double profit = 0;
  double best_profit = 0;
  size_t best_count = 0;
  float forgone = 0;
  for (Offer offer : offers) {
    const Savings& savings = *drafts[offer.row];
    for (uint32_t& len = lens[offer.row]; len < offer.end; ++len) {
      if (taken.size() == best_count) forgone = offer.saving_per_token;
      if (taken.size() == budget) break;
      profit += savings[len + 1] - savings[len] - cost.price_after(taken.size()) - (len == 0 ? cost.entry_price() : 0);
      taken.push_back(offer.row);
      if (profit > best_profit) {
        best_profit = profit;
        best_count = taken.size();
        forgone = 0;
      }
    }
    if (lens[offer.row] < offer.end) break;
  }
  for (uint32_t row : std::span(taken).subspan(best_count)) --lens[row];
  return forgone;
}

uint32_t best_uniform_len(std::span<const Savings* const> drafts, uint32_t requests, const StepCost& cost,
                          std::span<const uint32_t> lens) {
  uint32_t best_len = 0;
  size_t priced = 0;
  double price = 0;
  double best_profit = -INFINITY;
  for (uint32_t len : lens) {
    for (; priced < size_t{requests} * len; ++priced) price += cost.price_after(priced);
    double profit = len == 0 ? 0 : -price - requests * cost.entry_price();
    for (const Savings* savings : drafts)
      if (!savings->empty()) profit += (*savings)[std::min<size_t>(len, savings->size() - 1)];
    if (profit > best_profit) {
      best_profit = profit;
      best_len = len;
    }
  }
  return best_len;
}

}  // namespace agspec
