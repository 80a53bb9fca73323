#pragma once

#include "global_corpus.h"
#include "token_shapes.h"
#include "trail.h"

namespace agspec {

// Drafts token by token: occurrences from all corpora vote, and a model gives each token its chance.
// It offers every length that might pay, and the caller chooses one (draft_lens.h).
//
// It follows a model drafter's proposal until the votes give a likelier token, or the proposal ends.
class AdaptivePolicy final : public Policy {
 public:
  // `global` may be null.
  AdaptivePolicy(std::shared_ptr<const GlobalCorpus> global, uint32_t cap, Pricing pricing, VoteModel model)
      : Policy(cap, 1, pricing), global_(std::move(global)), model_(std::move(model)), merge_(model_.learns()) {}

  void check(const Session& session) const override;
  void propose(const Session& session, const Question& question, Draft& draft) override;
  void study() override;

  void set_global(std::shared_ptr<const GlobalCorpus> global);
  void set_shapes(TokenShapes shapes);
  std::vector<float> weights();

 private:
  // Sets the poll's `chosen` token, between the winner and the first of `proposal`, and returns its chance.
  float choose(Poll& poll, Tokens proposal, size_t depth) const;
  void learn(Session& session, Role& role, const Draft& draft, const Verdict& verdict) override;
  void learn_poll(const Poll& poll, std::span<const Poll::Vote> votes, Token truth, Habits& habits);

  std::shared_ptr<const GlobalCorpus> global_;
  TokenShapes shapes_;
  VoteModel model_;
  MergeModel merge_;
};

}  // namespace agspec
