#pragma once

#include <shared_mutex>

#include "index/global_corpus.h"
#include "policy/request_state.h"
#include "policy/token_traits.h"

namespace agspec {

// Drafts token by token. Each earlier occurrence of the context's end is a voter for the token that followed it, and a
// model gives the tokens with most votes, the finalists, their chances. The policy offers every length that might pay,
// and the caller chooses one (draft_lens.h). A LiveText is one session's own indexed text.
//
// A draft follows a model drafter's proposal until the votes give a likelier token, or the proposal ends.
class AdaptivePolicy final : public Policy {
 public:
  // `global` is the operator's fixed corpus, or null. `cap` is the longest draft. Policy's scale, 1, is not used.
  AdaptivePolicy(std::shared_ptr<const GlobalCorpus> global, uint32_t cap, Pricing pricing, VoteModel model)
      : Policy(cap, 1, pricing), global_(std::move(global)), model_(std::move(model)), merge_(model_.learns()) {}

  // A session's token counts vote only up to this price, which is the fraction of a step that verifying a token takes.
  // They find unlikely tokens, which at a higher price would gain less time than the search takes.
  std::atomic<float> max_price_for_counts = 0.05f;

  void check(const LiveText& live_text) const override;
  void propose(const LiveText& live_text, const DraftQuery& query, Draft& draft) override;
  bool allows_any_order() const override { return true; }
  void settle(const Draft& draft) override;
  CopySearch::Source study(LiveText& live_text, const Draft& draft, uint32_t document) override;
  void finish(const LiveText& live_text, Tokens reply) override;
  void run_deferred() override;

  void set_global(std::shared_ptr<const GlobalCorpus> global);
  void set_traits(TokenTraits traits);  // Traits say what each token looks like, such as a word or a bracket.
  std::vector<float> weights();
  void set_weights(std::vector<float> weights);

  // Starts an empty shared corpus, which every finished reply joins. A limit of zero turns sharing off.
  void share(size_t max_bytes);
  struct Reply {
    std::vector<Token> tokens;
    uint64_t author;     // This is the writing session's id, or zero.
    uint64_t salt_hash;  // Only sessions whose `cache_salt` has this hash draft from the reply.
  };
  void add_shared(Tokens reply, uint64_t author, uint64_t salt_hash);
  // The oldest reply comes first.
  std::vector<Reply> shared_replies();
  struct SharedSize {
    size_t tokens = 0;
    size_t bytes = 0;
    size_t replies_ever = 0;
  };
  SharedSize shared_size();

 private:
  // Sets the prediction's `chosen` token, between the winner and the first of `proposal`, and returns its chance.
  float choose(Prediction& prediction, Tokens proposal, size_t depth);
  void learn(LiveText& live_text, Role& role, const Draft& draft, const Verification& verification) override;
  void learn_finalists(const Prediction& prediction, Token truth, TokenStats& token_stats,
                       VoteModel::Gradients& gradients) const;
  // Adds the voters' gradients to the finalists', and leaves both for `run_deferred`.
  void queue_gradients(Lessons& lessons);

  // Engines draft side by side under this lock. Writers hold it for some microseconds at a time.
  std::shared_mutex model_mutex_;
  std::shared_ptr<const GlobalCorpus> global_;
  std::unique_ptr<SharedCorpus> shared_;
  TokenTraits traits_;
  VoteModel model_;
  std::mutex sharing_mutex_;  // This lock is held while one whole reply is added.
  std::atomic<bool> shares_ = false;

  // Policy::mutex_ guards the remaining members.
  MergeModel merge_;
  std::vector<VoteModel::Gradients> gradients_;
  std::vector<Reply> finished_;
};

}  // namespace agspec
