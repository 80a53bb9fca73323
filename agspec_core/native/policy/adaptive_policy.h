#pragma once

#include <shared_mutex>

#include "index/global_corpus.h"
#include "policy/request_state.h"
#include "policy/token_traits.h"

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

  // The counts find unlikely tokens. In a dearer step those would gain less time than looking for them takes.
  std::atomic<float> max_price_for_counts = 0.05f;

  void check(const LiveText& live_text) const override;
  void propose(const LiveText& live_text, const DraftQuery& query, Draft& draft) override;
  bool allows_any_order() const override { return true; }
  void settle(const Draft& draft) override;
  CopySearch::Source study(LiveText& live_text, const Draft& draft, uint32_t document) override;
  void finish(const LiveText& live_text, Tokens reply) override;
  void run_deferred() override;

  void set_global(std::shared_ptr<const GlobalCorpus> global);
  void set_traits(TokenTraits traits);
  std::vector<float> weights();
  void set_weights(std::vector<float> weights);

  // Starts an empty shared corpus, which every finished reply joins. Zero bytes: none.
  void share(size_t max_bytes);
  struct Reply {
    std::vector<Token> tokens;
    uint64_t author, salt_hash;  // A session's id, or zero; and its salt_hash.
  };
  void add_shared(Tokens reply, uint64_t author, uint64_t salt_hash);
  // The oldest first.
  std::vector<Reply> shared_replies();
  struct SharedSize {
    size_t tokens = 0, bytes = 0, replies_ever = 0;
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
  std::mutex sharing_mutex_;  // Held while one reply is added.
  std::atomic<bool> shares_ = false;

  // Under mutex_.
  MergeModel merge_;
  std::vector<VoteModel::Gradients> gradients_;
  std::vector<Reply> finished_;
};

}  // namespace agspec
