#pragma once

#include <array>
#include <memory>
#include <utility>

#include "index/flat_array.h"
#include "index/index.h"

namespace agspec {

// Hash chains give the latest places where the last few tokens occurred. A lookup's cost does not grow with the corpus,
// but hashes can collide, so callers compare the text themselves.
//
// A place that is alone in a chain is left out of the chains for longer runs until a second place joins it. Most runs
// are unique, so this rule more than halves the slots.
class HashChains final : public Index {
 public:
  // Each level has the chains for runs of one of these lengths, in tokens.
  static constexpr std::array<uint32_t, 5> kLengths = {1, 2, 3, 6, 16};
  using Hashes = std::array<uint64_t, kLengths.size()>;  // A hash is zero where the context is too short.

  static Hashes hashes(Tokens context, uint64_t salt_hash = 0) {
    Hashes hashes{};
    uint64_t hash = salt_hash;
    for (size_t len = 1, level = 0; len <= std::min<size_t>(context.size(), kLengths.back()); ++len) {
      hash = mix(hash, from_end(context, len - 1));
      if (len == kLengths[level]) hashes[level++] = hash | 1;
    }
    return hashes;
  }

  void extend(const Documents& documents, uint32_t document) override {
    Tokens tokens = documents[document].tokens;
    auto offset = static_cast<uint32_t>(tokens.size() - 1);
    if (offset == 0 || offset < documents[document].lead) return;
    uint32_t entry = entries_.append({{document, offset}, {kUnlinked, kUnlinked, kUnlinked, kUnlinked, kUnlinked}});
    Hashes keys = hashes(tokens.first(offset), documents[document].salt_hash);
    for (uint64_t key : keys) prefetch(key);
    for (size_t level = 0; level < keys.size(); ++level) {
      uint32_t other = link(entry, level, keys[level]);
      if (other == kNone) return;
      if (level + 1 < keys.size() && entries_[other].previous[level + 1] == kUnlinked) {
        Occurrence at = entries_[other].at;
        const Document& other_document = documents[at.document];
        link(other, level + 1,
             hashes(Tokens(other_document.tokens).first(at.offset), other_document.salt_hash)[level + 1]);
      }
    }
  }

  void prefetch(uint64_t hash) const {
    const Shard& shard = shards_[hash >> kShardShift];
    __builtin_prefetch(shard.slots.get() + home(shard, hash));
  }
  // Entries are numbered in the order of indexing. `latest` and `previous` return kNone at the end of a chain.
  uint32_t latest(uint64_t hash) const {
    const Shard& shard = shards_[hash >> kShardShift];
    return hash == 0 || shard.size == 0 ? kNone : shard.slots[probe(shard, hash)].entry;
  }
  uint32_t previous(uint32_t entry, size_t level) const {
    uint32_t previous = entries_[entry].previous[level];
    return previous == kUnlinked ? kNone : previous;  // A collision can lead here from another level.
  }

  // These return where `latest` and `previous` read their answers, so that a caller can unlink entries. They return
  // null if there is no such chain.
  uint32_t* link_to_latest(uint64_t hash) {
    Shard& shard = shards_[hash >> kShardShift];
    return hash == 0 || shard.size == 0 ? nullptr : &shard.slots[probe(shard, hash)].entry;
  }
  uint32_t* link_from(uint32_t entry, size_t level) {
    return entries_[entry].previous[level] == kUnlinked ? nullptr : &entries_[entry].previous[level];
  }

  Occurrence at(uint32_t entry) const { return entries_[entry].at; }
  uint32_t size() const { return entries_.size(); }

  size_t bytes() const override { return entries_.bytes() + sizeof(shards_) + slot_count_ * sizeof(Slot); }

 private:
  struct Entry {
    Occurrence at;
    std::array<uint32_t, kLengths.size()> previous;
  };
  struct Slot {
    uint32_t key = 0;  // The key is the hash's low half, which is zero only in an empty slot.
    uint32_t entry = kNone;
  };
  // Shards keep each rehash short, since it happens under a lock that the engine's decode steps wait for.
  struct Shard {
    std::unique_ptr<Slot[]> slots;
    uint32_t size = 0, count = 0;
  };
  static constexpr uint32_t kShardShift = 56;
  static constexpr uint32_t kUnlinked = kNone - 1;  // An entry has this link at each level that leaves it out.

  static size_t home(const Shard& shard, uint32_t key) { return uint64_t{key} * shard.size >> 32; }
  static size_t probe(const Shard& shard, uint32_t key) {
    size_t slot = home(shard, key);
    while (shard.slots[slot].key != 0 && shard.slots[slot].key != key) slot = slot + 1 == shard.size ? 0 : slot + 1;
    return slot;
  }

  // Makes `entry` the latest of its chain, and returns the chain's former latest entry.
  uint32_t link(uint32_t entry, size_t level, uint64_t hash) {
    uint32_t former = hash ? std::exchange(head(hash), entry) : kNone;
    entries_[entry].previous[level] = former;
    return former;
  }

  uint32_t& head(uint64_t hash) {
    Shard& shard = shards_[hash >> kShardShift];
    if (5 * (size_t{shard.count} + 1) > 4 * size_t{shard.size}) {
      uint32_t size = shard.size + shard.size / 2 + 8;
      Shard old = std::exchange(shard, {std::make_unique<Slot[]>(size), size, shard.count});
      slot_count_ += size - old.size;
      for (Slot slot : std::span(old.slots.get(), old.size))
        if (slot.key != 0) shard.slots[probe(shard, slot.key)] = slot;
    }
    Slot& slot = shard.slots[probe(shard, hash)];
    if (slot.key == 0) ++shard.count;
    slot.key = static_cast<uint32_t>(hash);
    return slot.entry;
  }

  FlatArray<Entry> entries_;
  std::array<Shard, 1u << (64 - kShardShift)> shards_;
  size_t slot_count_ = 0;
};

}  // namespace agspec
