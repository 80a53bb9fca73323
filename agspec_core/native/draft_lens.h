#pragma once

#include "policy.h"
#include "step_cost.h"

namespace agspec {

// Fills `draft.savings`. `alive[i]` is the chance that the first i predicted tokens are all right,
// for every token of the draft and at most one more. `goes_on`: a limit cut the prediction short.
//
// A request needs one step for each wrong prediction, whatever it drafts, and a further step whenever
// a draft ends before that. So a length is worth the further steps it avoids, not the tokens it
// gains. On recorded sessions that is 2% (light) to 4% (loaded) faster than a threshold on the chance.
void estimate_savings(std::span<const float> alive, bool goes_on, float price, Draft& draft);

// Cuts the drafts that have savings to the lengths that save the batch most time, with at most
// `budget` tokens in all. Returns what the best token left out would have saved, or 0.
float share_budget(std::span<Draft* const> drafts, const StepCost& cost, uint32_t budget);

}  // namespace agspec
