#pragma once

#include <array>

#include "policy/context_counts.h"

namespace agspec {

// Holds what the adaptive policy learns of one session's tokens. Anything keyed by token could carry text to another
// session, so each session has its own statistics. Tokens that hash alike share a slot.
class TokenStats {
 public:
  ContextCounts counts;

  using Slots = std::array<uint16_t, 4>;
  // Returns where four learned biases are kept: for `token`, for the last token of `context`, and for `token` after
  // the last one and the last two. The context must not be empty.
  static Slots slots(Tokens context, Token token) {
    uint64_t one = mix(1, context.back());
    uint64_t two = mix(one, context.size() > 1 ? from_end(context, 1) : kNone);
    auto slot = [](uint64_t hash) { return static_cast<uint16_t>(hash % kBiasSlots); };
    return {slot(mix(0, token)), slot(one), slot(mix(one + 1, token)), slot(mix(two, token))};
  }

  void prefetch(const Slots& slots) const {
    for (uint16_t slot : slots) __builtin_prefetch(&biases_[slot]);
  }
  void prefetch_age(Token token) const { __builtin_prefetch(&written_at_[mix(0, token) % kAgeSlots]); }

  // Returns, in log-odds, how much more often than predicted the model wrote the token with these slots.
  float bias(const Slots& slots) const {
    int sum = 0;
    for (uint16_t slot : slots) sum += biases_[slot];
    return sum / kBiasScale;
  }
  void adjust(const Slots& slots, float change) {
    for (uint16_t slot : slots)
      biases_[slot] = static_cast<int16_t>(std::clamp(biases_[slot] + int(change * kBiasScale), -30000, 30000));
  }

  void wrote(Token token) {
    ++clock_;
    if (clock_ == 0) clock_ = 1;  // A time of zero marks a token that was never written.
    written_at_[mix(0, token) % kAgeSlots] = clock_;
  }
  // Returns how many tokens ago the model last wrote `token`, modulo 65536, or kNone if it never did.
  uint32_t age(Token token) const {
    uint16_t written_at = written_at_[mix(0, token) % kAgeSlots];
    return written_at ? static_cast<uint16_t>(clock_ - written_at) : kNone;
  }

 private:
  static constexpr size_t kBiasSlots = 16384;
  static constexpr size_t kAgeSlots = 4096;
  static constexpr float kBiasScale = 4096;  // A stored bias of this size is 1 in log-odds.

  std::array<int16_t, kBiasSlots> biases_{};
  std::array<uint16_t, kAgeSlots> written_at_{};
  uint16_t clock_ = 0;
};

}  // namespace agspec
