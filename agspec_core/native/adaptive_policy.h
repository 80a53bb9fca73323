#pragma once

#include "global_corpus.h"
#include "policy.h"
#include "vote_model.h"

namespace agspec {

// Drafts token by token: occurrences from all corpora vote, and the draft ends when the chance
// that all of it is accepted no longer pays for verifying one more token.
class AdaptivePolicy final : public Policy {
 public:
  // `cost` is that of verifying one token, as a share of a step. `global` may be null.
  AdaptivePolicy(std::shared_ptr<const GlobalCorpus> global, uint32_t cap, double cost, VoteModel model)
      : Policy(cap, 1), global_(std::move(global)), cost_(cost), model_(std::move(model)) {}

  void check(const Session& session) const override;
  void propose(const Session& session, Tokens context, uint32_t document, const Role& role, uint32_t max_len,
               Draft& draft) override;

  void set_global(std::shared_ptr<const GlobalCorpus> global);
  std::vector<float> weights();

 private:
  void learn(Session& session, Role& role, const Draft& draft, const Verdict& verdict) override;

  std::shared_ptr<const GlobalCorpus> global_;
  const double cost_;
  VoteModel model_;
  double mean_tokens_ = 2, mean_time_ = 1;  // Of recent steps; time is in steps without a draft.
};

}  // namespace agspec
