#pragma once

#include <array>
#include <utility>

#include "flat_array.h"
#include "index.h"

namespace agspec {

// Hash chains that give the latest places where the last few tokens occurred. A lookup costs the
// same however large the corpus is, but a hash can collide, so callers compare the text themselves.
class RecentIndex final : public Index {
 public:
  static constexpr std::array<uint32_t, 5> kLengths = {1, 2, 3, 6, 16};
  using Hashes = std::array<uint64_t, kLengths.size()>;  // Zero where the context is too short.

  static Hashes hashes(Tokens context) {
    Hashes hashes{};
    uint64_t hash = 0;
    for (size_t len = 1, level = 0; len <= std::min<size_t>(context.size(), kLengths.back()); ++len) {
      hash = (hash + from_end(context, len - 1) + 1) * 0x9E3779B97F4A7C15;
      hash ^= hash >> 32;
      if (len == kLengths[level]) hashes[level++] = hash | 1;
    }
    return hashes;
  }

  void extend(const Documents& documents, uint32_t document) override {
    Tokens tokens = documents[document].tokens;
    auto offset = static_cast<uint32_t>(tokens.size() - 1);
    if (offset == 0 || offset < documents[document].lead) return;
    uint32_t entry = entries_.append({{document, offset}, {}});
    Hashes keys = hashes(tokens.first(offset));
    for (size_t level = 0; level < keys.size(); ++level)
      entries_[entry].previous[level] = keys[level] ? std::exchange(head(keys[level]), entry) : kNone;
  }

  // Entries are numbered in the order of indexing. Both return kNone at the end of the chain.
  uint32_t latest(uint64_t hash) const {
    const Shard& shard = shards_[hash >> kShardShift];
    return hash == 0 || shard.slots.empty() ? kNone : shard.slots[probe(shard, hash)].entry;
  }
  uint32_t previous(uint32_t entry, size_t level) const { return entries_[entry].previous[level]; }

  Occurrence at(uint32_t entry) const { return entries_[entry].at; }
  uint32_t size() const { return entries_.size(); }

  size_t bytes() const override {
    size_t total = entries_.bytes() + sizeof(shards_);
    for (const Shard& shard : shards_) total += shard.slots.capacity() * sizeof(Slot);
    return total;
  }

 private:
  struct Entry {
    Occurrence at;
    std::array<uint32_t, kLengths.size()> previous;
  };
  struct Slot {
    uint32_t key = 0;  // The hash's low half, which is never zero.
    uint32_t entry = kNone;
  };
  // Shards keep each rehash short, since it happens under the lock that steps take.
  struct Shard {
    std::vector<Slot> slots;
    size_t count = 0;
  };
  static constexpr uint32_t kShardShift = 56;

  static size_t probe(const Shard& shard, uint32_t key) {
    size_t slot = uint64_t{key} * shard.slots.size() >> 32;
    while (shard.slots[slot].key != 0 && shard.slots[slot].key != key)
      slot = slot + 1 == shard.slots.size() ? 0 : slot + 1;
    return slot;
  }

  uint32_t& head(uint64_t hash) {
    Shard& shard = shards_[hash >> kShardShift];
    if (5 * (shard.count + 1) > 4 * shard.slots.size()) {
      std::vector<Slot> old(shard.slots.size() * 3 / 2 + 8);
      old.swap(shard.slots);
      for (Slot slot : old)
        if (slot.key != 0) shard.slots[probe(shard, slot.key)] = slot;
    }
    Slot& slot = shard.slots[probe(shard, hash)];
    shard.count += slot.key == 0;
    slot.key = static_cast<uint32_t>(hash);
    return slot.entry;
  }

  FlatArray<Entry> entries_;
  std::array<Shard, 1u << (64 - kShardShift)> shards_;
};

}  // namespace agspec
