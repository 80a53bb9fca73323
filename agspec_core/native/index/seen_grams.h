#pragma once

#include <array>

#include "index/text.h"

namespace agspec {

// Holds a fingerprint of every run of kLength tokens in a corpus. They tell new text from resent text
// wherever it has moved to, which a common prefix cannot once an agent shortens its earlier turns.
// A false positive (about one in a billion) only leaves a token unindexed.
class SeenGrams {
 public:
  static constexpr uint32_t kLength = 32;

  // Adds the runs of `tokens` that end at index `from` or later.
  void add(Tokens tokens, size_t from) {
    each_gram(tokens, from, [&](size_t, uint64_t hash) {
      Shard& shard = shards_[hash >> kShardShift];
      if (4 * (shard.count + 1) > 3 * shard.slots.size()) grow(shard);
      uint32_t& slot = shard.slots[probe(shard, fingerprint(hash))];
      if (slot == 0) ++shard.count;
      slot = fingerprint(hash);
    });
  }

  // Calls `visit(index)` for each run not added yet that ends at index `from` or later.
  template <class Visit>
  void each_unseen(Tokens tokens, size_t from, Visit visit) const {
    each_gram(tokens, from, [&](size_t index, uint64_t hash) {
      const Shard& shard = shards_[hash >> kShardShift];
      if (shard.slots.empty() || shard.slots[probe(shard, fingerprint(hash))] == 0) visit(index);
    });
  }

  size_t bytes() const {
    size_t total = sizeof(shards_);
    for (const Shard& shard : shards_) total += shard.slots.capacity() * sizeof(uint32_t);
    return total;
  }

 private:
  // Shards keep each rehash short, since it happens under a lock that drafting waits for.
  struct Shard {
    std::vector<uint32_t> slots;  // An empty slot holds zero.
    size_t count = 0;
  };
  static constexpr uint32_t kShardShift = 58;
  static constexpr uint64_t kBase = 0x9E3779B97F4A7C15;
  static constexpr uint64_t kLeavingWeight = [] {
    uint64_t weight = 1;
    for (uint32_t i = 0; i < kLength; ++i) weight *= kBase;
    return weight;
  }();

  template <class Visit>
  static void each_gram(Tokens tokens, size_t from, Visit visit) {
    size_t start = from < kLength ? 0 : from + 1 - kLength;
    uint64_t rolling = 0;
    for (size_t index = start; index < tokens.size(); ++index) {
      rolling = rolling * kBase + tokens[index];
      if (index >= start + kLength) rolling -= kLeavingWeight * tokens[index - kLength];
      if (index + 1 >= start + kLength) visit(index, (rolling ^ (rolling >> 31)) * 0xD6E8FEB86659FD93);
    }
  }

  static uint32_t fingerprint(uint64_t hash) { return std::max(static_cast<uint32_t>(hash >> 26), 1u); }

  static size_t probe(const Shard& shard, uint32_t fingerprint) {
    size_t mask = shard.slots.size() - 1;
    size_t slot = fingerprint & mask;
    while (shard.slots[slot] != 0 && shard.slots[slot] != fingerprint) slot = (slot + 1) & mask;
    return slot;
  }

  static void grow(Shard& shard) {
    std::vector<uint32_t> old(std::max<size_t>(16, 2 * shard.slots.size()));
    old.swap(shard.slots);
    for (uint32_t fingerprint : old)
      if (fingerprint != 0) shard.slots[probe(shard, fingerprint)] = fingerprint;
  }

  std::array<Shard, 1u << (64 - kShardShift)> shards_;
};

}  // namespace agspec
