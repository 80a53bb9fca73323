#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <vector>

namespace agspec {

using Token = uint32_t;
using Tokens = std::span<const Token>;

// Sessions (agent runs) in a group share one index, and each has a bit in this set. In a large group, bits are shared.
using Members = uint64_t;

constexpr uint32_t kNone = UINT32_MAX;
constexpr Token kTokenLimit = 1u << 31;  // The suffix indexes keep a flag of their own in a token's top bit.

// Longer matches count as this long. The limit bounds a lookup, and is past every useful draft length.
constexpr uint32_t kMaxMatch = 256;
// A match reports at most this many occurrences, so that a common token costs bounded time.
// On logged sessions, 256 drafted no better.
constexpr uint32_t kMaxOccurrences = 64;

// An edit outdates a piece of a file. The policy `adaptive` drafts only from current pieces, and `paper` from both.
enum class DocumentStatus : uint8_t { kCurrent, kOutdated, kDeleted };
// A form is a spelling in which text is indexed, such as JSON-escaped. `Form` in engine.proto lists the forms.
constexpr uint32_t kFormCount = 7;
constexpr uint32_t kRespelledForm = 6;  // Such text has the escapes and indentation of a reply that copies it.

struct Document {
  std::vector<Token> tokens;
  // The first `lead` tokens are context that another document already holds. They lengthen a
  // match, but are never a continuation, so resent text does not count twice.
  uint32_t lead = 0;
  uint32_t form = 0;              // Each draft reports the form of its source.
  uint32_t output_start = kNone;  // The tokens that the model wrote begin here.
  uint64_t salt_hash = 0;         // Shared replies are kept apart by this hash of vLLM's `cache_salt`.
};
using Documents = std::vector<Document>;

// The match ends, and its continuation starts, at `offset`.
struct Occurrence {
  uint32_t document;
  uint32_t offset;
};

inline Tokens last(Tokens tokens, size_t count) { return tokens.last(std::min(count, tokens.size())); }
inline uint32_t common_prefix(Tokens a, Tokens b) {
  return static_cast<uint32_t>(std::ranges::mismatch(a, b).in1 - a.begin());
}

inline Tokens first(Tokens tokens, size_t count) { return tokens.first(std::min(count, tokens.size())); }

inline Token from_end(Tokens tokens, size_t skip) { return tokens[tokens.size() - 1 - skip]; }

inline uint64_t mix(uint64_t hash, Token token) {
  hash = (hash + token + 1) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 32;
}

// Returns the length of the longest common suffix, given that the last `known` tokens agree.
inline uint32_t common_suffix(Tokens a, Tokens b, uint32_t known) {
  size_t limit = std::min(a.size(), b.size());
  while (known < limit && from_end(a, known) == from_end(b, known)) ++known;
  return known;
}

inline void check_tokens(Tokens tokens) {
  if (std::ranges::any_of(tokens, [](Token token) { return token >= kTokenLimit; }))
    throw std::invalid_argument("a token id is negative or above 2^31 - 1");
}

}  // namespace agspec
