#pragma once

#include <array>

#include "index/text.h"

namespace agspec {

// Estimates the chances of acceptance for a model drafter's token (proposed) and for AgSpec's own (retrieved).
//
// Each `Case` has its own logistic regression, which learns while serving, as drafters differ, and sees no token's id.
class MergeModel {
 public:
  enum Case : uint8_t { kAgree, kDisagree, kRetrievalSilent, kCaseCount };
  struct Evidence {
    Case kind;
    uint32_t depth;         // This is the token's position in the drafter's proposal, from 0.
    float winner_chance;    // Retrieval alone gives its own token this chance.
    float proposed_chance;  // Retrieval gives the drafter's token this chance, if the two tokens differ.
  };
  struct Chances {
    float proposed, retrieved;  // `retrieved` is zero unless the two tokens differ.
  };

  explicit MergeModel(bool learns);

  Chances chances(const Evidence& evidence) const;
  void learn(const Evidence& evidence, bool proposed_was_right, bool retrieved_was_right);

 private:
  static constexpr size_t kFeatures = 5;
  using Vector = std::array<float, kFeatures>;
  struct Regression {
    Vector weights, squares;  // `squares` holds AdaGrad's sums of squared gradients.
  };

  static Vector features(const Evidence& evidence);

  bool learns_;
  std::array<Regression, kCaseCount> proposed_;
  Regression retrieved_;
};

}  // namespace agspec
