#include "length/draft_lens.h"

#include <cmath>

namespace agspec {
namespace {

constexpr float kTypicalChance = 0.45f, kMaxChance = 0.97f;  // For tokens past the prediction.
constexpr int kLanes = 4;                                    // A single running minimum would not vectorise.

// Some more tokens of one draft.
struct Offer {
  float saving_per_token;
  uint32_t row, end;
};

// Along the upper concave hull of the savings, so that a draft's offers get worse in order.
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

void estimate_savings(std::span<const float> alive, size_t draft_len, bool goes_on, float price, Savings& savings) {
  size_t known = alive.size() - 1;
  if (draft_len == 0) return;
  // By tokens written: the expected time, in steps, still to spend before the first wrong prediction.
  thread_local std::vector<float> time_left;
  time_left.assign(known + 1 + kLanes, INFINITY);
  float chance = goes_on ? std::min(alive[known] / alive[known - 1], kMaxChance) : kTypicalChance;
  time_left[known] = alive[known] * (1 + std::min(chance / (1 - chance), std::sqrt(2 * price / (1 - chance))));
  time_left[known + 1] = time_left[known] * chance;
  for (size_t written = known; --written > 0;) {
    std::array<float, kLanes> best;
    best.fill(time_left[written + 1]);
    const float each = alive[written] * price, *after = &time_left[written + 1];
    for (int len = 1, longest = static_cast<int>(known - written); len <= longest; len += kLanes)
      for (int lane = 0; lane < kLanes; ++lane)
        best[lane] = std::min(best[lane], each * (len + lane) + after[len + lane]);
    time_left[written] = alive[written] + std::ranges::min(best);
  }
  for (size_t len = 0; len <= draft_len; ++len) savings.push_back(time_left[1] - time_left[len + 1]);
}

float divide_budget(std::span<const Savings* const> drafts, const StepCost& cost, uint32_t budget,
                    std::vector<uint32_t>& lens) {
  thread_local std::vector<Offer> offers;
  thread_local std::vector<uint32_t> taken;  // A row for each token, the best first.
  offers.clear();
  taken.clear();
  lens.assign(drafts.size(), 0);
  for (uint32_t row = 0; row < drafts.size(); ++row) add_offers(*drafts[row], cost.entry_price(), row, offers);
  std::ranges::stable_sort(offers, std::greater{}, &Offer::saving_per_token);

  // A first token can cost more than later ones, so the best total may lie beyond a loss.
  double profit = 0, best_profit = 0;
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
  double price = 0, best_profit = -INFINITY;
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
