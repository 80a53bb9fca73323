#pragma once

#include "index/text.h"

namespace agspec {

// Describes each token's text in 13 bits that token_traits.py defines: its kind (word, number, line end and so on), its
// size in characters, and its brackets and quotes. There are only 16 kinds and 16 sizes, so a learned weight keyed by
// either reveals no session's text. Without a tokenizer, every kind and size is zero.
class TokenTraits {
 public:
  TokenTraits() = default;
  TokenTraits(std::vector<uint16_t> traits, std::vector<Token> variants, std::vector<uint16_t> words)
      : traits_(std::move(traits)), variants_(std::move(variants)), words_(std::move(words)) {}

  uint8_t kind(Token token) const { return bits(token) & 15; }
  uint8_t size(Token token) const { return bits(token) >> 4 & 15; }
  bool opens_bracket(Token token) const { return bits(token) >> 8 & 1; }
  uint32_t closed_brackets(Token token) const { return bits(token) >> 9 & 3; }
  bool toggles_quote(Token token) const { return bits(token) >> 11 & 1; }
  bool has_backslash(Token token) const { return bits(token) >> 12 & 1; }

  bool is_indentation(Token token) const { return kind(token) == 3; }
  bool ends_line(Token token) const { return kind(token) == 1 || kind(token) == 2; }
  bool is_word(Token token) const { return kind(token) >= 8; }
  // Returns the next in a ring of tokens that spell one word, as ` parse`, `.parse` and `Parse` do.
  Token next_variant(Token token) const { return token < variants_.size() ? variants_[token] : token; }

  // Returns a hash of the token's letters, ignoring leading spaces and punctuation, or zero if the token is no word.
  uint16_t word(Token token) const { return token < words_.size() ? words_[token] : 0; }

 private:
  uint16_t bits(Token token) const { return token < traits_.size() ? traits_[token] : 0; }

  std::vector<uint16_t> traits_;
  std::vector<Token> variants_;
  std::vector<uint16_t> words_;
};

}  // namespace agspec
