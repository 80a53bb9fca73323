#pragma once

#include <span>

#include "length/step_cost.h"

namespace agspec {

// Entry n is the number of steps that a draft of n tokens is expected to save.
using Savings = std::vector<float>;

// Appends the savings of a draft of up to `draft_len` tokens. The policy predicts the draft's tokens and perhaps one
// more, and `alive[i]` is the chance that the first i are all right. `goes_on` says that the longest allowed draft cut
// the prediction short. `price` is the fraction of a step that verifying one drafted token takes.
//
// A request needs one step for each wrong prediction, whatever it drafts, and a further step whenever
// a draft ends before that. So a length is worth the further steps it avoids, not the tokens it
// gains. On logged sessions that beats a threshold on the chance by 2% at light load and 4% under load.
void estimate_savings(std::span<const float> alive, size_t draft_len, bool goes_on, float price, Savings& savings);

// Sets `lens` to the lengths that save the batch most time, with at most `budget` tokens in all.
// Returns the steps that the best token left out would have saved, or 0.
float divide_budget(std::span<const Savings* const> drafts, const StepCost& cost, uint32_t budget,
                    std::vector<uint32_t>& lens);

// Returns the one of the ascending `lens` that saves most time if the engine pads all `requests` drafts to it.
uint32_t best_uniform_len(std::span<const Savings* const> drafts, uint32_t requests, const StepCost& cost,
                          std::span<const uint32_t> lens);

}  // namespace agspec
