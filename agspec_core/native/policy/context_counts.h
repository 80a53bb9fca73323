#pragma once

#include "policy/contexts.h"

namespace agspec {

// Counts the tokens that the model has written in each context, for one session. A context is a hash of a few earlier
// tokens, such as the last one and the open bracket. The table grows to a bound, and then contexts compete for rows.
class ContextCounts {
 public:
  static constexpr size_t kFollowers = 5;
  struct alignas(32) Row {
    uint32_t hash = 0;
    std::array<Token, kFollowers> tokens = {};    // The latest token comes first.
    std::array<uint8_t, kFollowers> counts = {};  // Unused places come last, and have a count of zero.
  };

  void prefetch(const Contexts::Hashes& hashes) const {
    for (uint32_t hash : hashes) __builtin_prefetch(&rows_[hash & (rows_.size() - 1)]);
  }
  // Returns null if the context has not occurred, or has lost its row.
  const Row* find(uint32_t hash) const {
    const Row& row = rows_[place_of(hash)];
    return row.hash == hash ? &row : nullptr;
  }
  void add(const Contexts::Hashes& hashes, Token token) {
    if (2 * used_rows_ > rows_.size() && rows_.size() < kMaxRows) grow();
    prefetch(hashes);
    for (uint32_t hash : hashes) {
      Row& row = rows_[place_of(hash)];
      if (row.hash == hash || take_over(row, hash)) count(row, token);
    }
  }
  size_t bytes() const { return rows_.size() * sizeof(Row); }

 private:
  static constexpr size_t kFirstRows = 256;
  static constexpr size_t kMaxRows = 32768;
  static constexpr size_t kMaxProbes = 8;
  static constexpr uint8_t kMaxCount = 63;  // At this count a row's counts are all halved, so that old text fades.

  // Returns the context's row, or else an empty one near its hash, or else one to compete for.
  size_t place_of(uint32_t hash) const {
    for (size_t probe = 0; probe < kMaxProbes; ++probe) {
      size_t place = (hash + probe) & (rows_.size() - 1);
      if (rows_[place].hash == hash || rows_[place].counts[0] == 0) return place;
    }
    return hash & (rows_.size() - 1);
  }

  // Returns whether `hash` got the row. A row whose counts add up to more than 1 stays, with its last count halved.
  bool take_over(Row& row, uint32_t hash) {
    if (row.counts[0] > 1 || row.counts[1] > 0) {
      *(std::ranges::find(row.counts, 0) - 1) /= 2;
      return false;
    }
    used_rows_ += row.counts[0] == 0 ? 1 : 0;
    row = {hash};
    return true;
  }

  // Moves the token to the front. A new token takes an empty place, or replaces the rarest token other than the latest.
  static void count(Row& row, Token token) {
    size_t at = 0;
    while (at < kFollowers && row.counts[at] > 0 && row.tokens[at] != token) ++at;
    if (at == kFollowers) {
      at = std::min_element(row.counts.rbegin(), row.counts.rend() - 1).base() - 1 - row.counts.begin();
      row.counts[at] = 0;
    }
    std::rotate(row.tokens.begin(), row.tokens.begin() + at, row.tokens.begin() + at + 1);
    std::rotate(row.counts.begin(), row.counts.begin() + at, row.counts.begin() + at + 1);
    row.tokens[0] = token;
    ++row.counts[0];
    if (row.counts[0] == kMaxCount)
      for (uint8_t& each : row.counts) each = (each + 1) / 2;
  }

  void grow() {
    std::vector<Row> old = std::exchange(rows_, std::vector<Row>(2 * rows_.size()));
    for (const Row& row : old)
      if (row.counts[0] > 0) rows_[place_of(row.hash)] = row;
  }

  std::vector<Row> rows_ = std::vector<Row>(kFirstRows);
  size_t used_rows_ = 0;
};

}  // namespace agspec
