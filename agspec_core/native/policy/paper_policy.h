#pragma once

#include "index/global_corpus.h"
#include "policy/policy.h"

namespace agspec {

// Drafts as the AgSpec paper does: it copies from the longest match, for a length in proportion to the match's.
class PaperPolicy final : public Policy {
 public:
  // These are the fields of PaperSettings in paper.py, which documents them.
  struct Settings {
    uint32_t cap;
    double first_scale;
    double rate;
    double break_even;
    uint32_t margin;
    uint32_t min_match;
    uint32_t max_match;
    bool use_session;
    bool vote;
  };

  // `global` is fixed text that the operator has indexed for all sessions, or null.
  PaperPolicy(Settings settings, std::shared_ptr<const GlobalCorpus> global);

  void check(const LiveText& live_text) const override;
  void propose(const LiveText& live_text, const DraftQuery& query, Draft& draft) override;

 private:
  void learn(LiveText& live_text, Role& role, const Draft& draft, const Verification& verification) override;
  uint32_t wanted_len(const Role& role, uint32_t match_len);

  const Settings settings_;
  const std::shared_ptr<const GlobalCorpus> global_;
};

}  // namespace agspec
