#pragma once

#include <array>

#include "policy/context_counts.h"

namespace agspec {

// What the adaptive policy learns of one session's tokens. Anything keyed by token could carry text
// to another session, so each has its own. Tokens that hash alike share a slot.
class TokenStats {
 public:
  ContextCounts counts;

  // The slots for `token` after `context`, which must not be empty.
  using Slots = std::array<uint16_t, 4>;
  static Slots slots(Tokens context, Token token) {
    uint64_t one = mix(1, context.back()), two = mix(one, context.size() > 1 ? from_end(context, 1) : kNone);
    auto slot = [](uint64_t hash) { return static_cast<uint16_t>(hash % kBiasSlots); };
    return {slot(mix(0, token)), slot(one), slot(mix(one + 1, token)), slot(mix(two, token))};
  }

  void prefetch(const Slots& slots) const {
    for (uint16_t slot : slots) __builtin_prefetch(&biases_[slot]);
  }
  void prefetch_age(Token token) const { __builtin_prefetch(&written_at_[mix(0, token) % kAgeSlots]); }

  // In log-odds: how much more often than predicted the model wrote this.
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
    if (++clock_ == 0) clock_ = 1;  // Zero means never.
    written_at_[mix(0, token) % kAgeSlots] = clock_;
  }
  // Tokens since the model last wrote this one, modulo 65536. kNone: never.
  uint32_t age(Token token) const {
    uint16_t written_at = written_at_[mix(0, token) % kAgeSlots];
    return written_at ? static_cast<uint16_t>(clock_ - written_at) : kNone;
  }

 private:
  static constexpr size_t kBiasSlots = 16384, kAgeSlots = 4096;
  static constexpr float kBiasScale = 4096;

  std::array<int16_t, kBiasSlots> biases_{};
  std::array<uint16_t, kAgeSlots> written_at_{};
  uint16_t clock_ = 0;
};

}  // namespace agspec
