#pragma once

#include <array>
#include <utility>

#include "policy/token_traits.h"

namespace agspec {

// To predict tokens, a session counts what the model wrote in each of these contexts, in the order of Contexts::hashes.
// Most pair the last token with something further back, which no exact match could see. A token's kind is one of 16
// rough classes, such as indentation or a line's end.
#define AGSPEC_CONTEXTS(X)                                                                            \
  X(after_last_token)                                                                                 \
  X(after_last_two_tokens)                                                                            \
  X(skipping_last_token)                                                                              \
  X(skipping_second_last_token)                                                                       \
  X(in_bracket_or_quote)                                                                              \
  X(after_line_start)                                                                                 \
  X(below_line_start)                                                                                 \
  X(in_structure) /* This context has no tokens except those that opened the line and the bracket. */ \
  X(after_three_kinds)                                                                                \
  X(after_last_kind)

// Follows a text token by token, and gives a hash of each context at its end.
class Contexts {
 public:
  static constexpr size_t kCount = 10;
  using Hashes = std::array<uint32_t, kCount>;

  void follow(Token token, const TokenTraits& traits) {
    depth_ -= std::min(depth_, traits.closed_brackets(token));
    if (traits.opens_bracket(token)) {
      brackets_[depth_ % brackets_.size()] = {last_[0], token};
      ++depth_;
    }
    if (traits.toggles_quote(token)) before_quote_ = before_quote_ == kNone ? last_[0] : kNone;
    if (traits.ends_line(token)) {
      if (line_start_ != kNone) start_above_ = line_start_;
      line_start_ = kNone;
      before_quote_ = kNone;  // An apostrophe must not open a quote for the rest of the reply.
    } else if (line_start_ == kNone && !traits.is_indentation(token)) {
      line_start_ = token;
    }
    last_ = {token, last_[0], last_[1]};
    kinds_ = kinds_ << 4 | traits.kind(token);
  }

  Hashes hashes() const {
    Bracket bracket = depth_ ? brackets_[(depth_ - 1) % brackets_.size()] : Bracket{};
    bool in_quote = before_quote_ != kNone;
    Token last_kind = kinds_ & 0xf;
    Token number = 0;
    auto hash = [&](std::initializer_list<Token> parts) {
      uint64_t hash = mix(0, number++);
      for (Token part : parts) hash = mix(hash, part);
      return static_cast<uint32_t>(hash);
    };
    return {hash({last_[0]}),
            hash({last_[0], last_[1]}),
            hash({last_kind, last_[1]}),
            hash({last_[0], last_[2]}),
            hash({last_[0], in_quote, in_quote ? before_quote_ : bracket.before}),
            hash({last_[0], line_start_}),
            hash({last_[0], start_above_}),
            hash({last_kind, in_quote, bracket.before, bracket.token, line_start_}),
            hash({kinds_ & 0xfff, in_quote, bracket.token}),
            hash({last_kind, in_quote, depth_ > 0})};
  }

 private:
  struct Bracket {
    Token before = kNone, token = kNone;
  };

  std::array<Token, 3> last_ = {kNone, kNone, kNone};  // The latest token comes first.
  uint32_t kinds_ = 0;                                 // Each recent kind has four bits, the latest lowest.
  std::array<Bracket, 4> brackets_;                    // The innermost open brackets are kept, at their depth modulo 4.
  uint32_t depth_ = 0;
  Token before_quote_ = kNone;  // This token preceded the open quote, or is kNone outside a quote.
  Token line_start_ = kNone;    // This is the line's first token after its indentation.
  Token start_above_ = kNone;   // This is the first such token of the last line that had one.
};

}  // namespace agspec
