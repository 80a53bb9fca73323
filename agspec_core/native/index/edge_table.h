#pragma once

#include <array>

#include "index/flat_array.h"
#include "index/text.h"

namespace agspec {

// Maps one node's tokens to nodes, in 8 bytes. Most nodes have a single edge, which is stored inline.
struct Edges {
  uint32_t key = kNone;  // The key is kNone, or the only edge's token, or a table's flag, log2 size and count.
  uint32_t value = 0;    // The value is the only edge's target, or the table's offset.

  bool empty() const { return key == kNone; }
};

// Holds a small open-addressed table for each node with several edges, so a rehash moves only one node's edges.
class EdgeTable {
 public:
  EdgeTable() { free_.fill(kNone); }

  // Returns the edge's target, or kNone.
  uint32_t find(Edges edges, Token token) const {
    if (!is_table(edges)) return edges.key == token ? edges.value : kNone;
    uint32_t slot = probe(edges, token);
    return slot == kNone ? kNone : slots_[slot].target;
  }

  void set(Edges& edges, Token token, uint32_t target) {
    if (edges.empty() || edges.key == token) {
      edges = {token, target};
      return;
    }
    if (!is_table(edges) || (is_full(edges) && find(edges, token) == kNone)) grow(edges);
    Slot& slot = slots_[probe(edges, token)];
    if (slot.token == kNone) ++edges.key;
    slot = {token, target};
  }

  Edges copy(Edges edges) {
    if (!is_table(edges)) return edges;
    uint32_t offset = allocate(log_size(edges));
    std::copy_n(&slots_[edges.value], size(edges), &slots_[offset]);
    return {edges.key, offset};
  }

  // Visits targets until `visit` returns false. Returns true if every call returned true.
  template <class Visit>
  bool all_targets(Edges edges, Visit visit) const {
    if (!is_table(edges)) return edges.empty() || visit(edges.value);
    for (uint32_t slot = edges.value; slot < edges.value + size(edges); ++slot)
      if (slots_[slot].token != kNone && !visit(slots_[slot].target)) return false;
    return true;
  }

  size_t bytes() const { return slots_.bytes(); }

 private:
  struct Slot {
    Token token = kNone;
    uint32_t target = kNone;
  };
  static constexpr uint32_t kCountBits = 26;

  static bool is_table(Edges edges) { return edges.key >= kTokenLimit && !edges.empty(); }
  static uint32_t log_size(Edges edges) { return (edges.key - kTokenLimit) >> kCountBits; }
  static uint32_t size(Edges edges) { return 1u << log_size(edges); }
  static bool is_full(Edges edges) {
    uint32_t count = edges.key & ((1u << kCountBits) - 1);
    return count == (size(edges) <= 4 ? size(edges) : size(edges) / 4 * 3);
  }

  // Returns the slot that holds `token` or would take it, or kNone if other tokens fill the table.
  uint32_t probe(Edges edges, Token token) const {
    uint32_t home = (token * 0x9E3779B1u) >> (32 - log_size(edges));
    for (uint32_t step = 0; step < size(edges); ++step) {
      uint32_t slot = edges.value + ((home + step) & (size(edges) - 1));
      if (slots_[slot].token == token || slots_[slot].token == kNone) return slot;
    }
    return kNone;
  }

  uint32_t allocate(uint32_t log_size) {
    uint32_t offset = free_[log_size];
    if (offset == kNone) return slots_.append({}, 1u << log_size);
    free_[log_size] = slots_[offset].target;
    std::fill_n(&slots_[offset], 1u << log_size, Slot{});
    return offset;
  }

  void grow(Edges& edges) {
    Edges old = edges;
    uint32_t log = is_table(old) ? log_size(old) + 1 : 1;
    edges = {kTokenLimit | log << kCountBits, allocate(log)};
    if (!is_table(old)) return set(edges, old.key, old.value);
    for (uint32_t slot = old.value; slot < old.value + size(old); ++slot)
      if (slots_[slot].token != kNone) set(edges, slots_[slot].token, slots_[slot].target);
    slots_[old.value].target = free_[log - 1];
    free_[log - 1] = old.value;
  }

  FlatArray<Slot> slots_;
  std::array<uint32_t, 32> free_;  // Each log2 size has a list of outgrown tables, chained through their first slots.
};

}  // namespace agspec
