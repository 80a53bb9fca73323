#include "policy/copy_search.h"

namespace agspec {
namespace {

// All lengths are in tokens.
constexpr size_t kComparedLen = 64;
constexpr size_t kMaxTokensBack = 12;
constexpr size_t kOccurrences = 4;
constexpr uint32_t kSmoothMatch = 16;      // A copy with so long an exact match needs no help.
constexpr size_t kMinRespelledLeft = 192;  // This many tokens make three of the longest drafts.
// Either text may skip this many words in a row, as a line's prefix or an escape may look like words.
constexpr int kMaxSkippedWords = 2;
constexpr int kMinWords = 4;         // A source needs this score from `follow` to count as copied.
constexpr int kMinWordsToGuess = 3;  // This score is enough if the session's last copy was respelled.

// Finds the words of one range in another, in order. Leaves both iterators after the last word found, and returns the
// words found less those skipped.
template <class Iterator>
int follow(Iterator& written, Iterator written_end, Iterator& source, Iterator source_end, const TokenTraits& traits) {
  auto is_word = [&](Token token) { return traits.word(token) != 0; };
  int score = 0;
  int missed = 0;
  for (Iterator word = written; missed <= kMaxSkippedWords; ++word) {
    word = std::find_if(word, written_end, is_word);
    if (word == written_end) break;
    Iterator reach = source + std::min<size_t>(source_end - source, kComparedLen);
    Iterator found = std::find_if(source, reach, is_word);
    int passed = 0;
    for (; found != reach && traits.word(*found) != traits.word(*word); ++passed)
      found = passed < kMaxSkippedWords ? std::find_if(found + 1, reach, is_word) : reach;
    if (found == reach) {
      ++missed;
      continue;
    }
    score += 1 - std::max(missed, passed);
    missed = 0;
    written = word + 1;
    source = found + 1;
  }
  return score;
}

// Calls `visit(text, offset, form)` for some recent places where the last two or more tokens of `context` occurred.
// Only the first `levels` of HashChains::kLengths are looked up. `form` is zero for text that was indexed as it came.
void each_occurrence(const LiveText& live_text, uint32_t own_document, Tokens context, size_t levels, auto visit) {
  const LiveCorpus& session = live_text.session_corpus;
  const Workspace& files = live_text.workspace;
  HashChains::Hashes hashes = HashChains::hashes(context);
  for (size_t level = levels; level-- > 1;) {
    uint32_t entry = files.latest(hashes[level], level);
    for (size_t count = 0; entry != kNone && count < kOccurrences; ++count, entry = files.previous(entry, level)) {
      Occurrence at = files.at(entry);
      visit(files.text(at.document), at.offset, files.file(at.document).form);
    }
  }
  // Files come first and so win ties, since the prompt may show the same lines behind line numbers or colour codes.
  for (size_t level = levels; level-- > 1;) {
    uint32_t entry = session.chains().latest(hashes[level]);
    for (size_t count = 0; entry != kNone && count < kOccurrences; ++count) {
      Occurrence at = session.chains().at(entry);
      Tokens text = session.document(at.document).tokens;
      // The tokens that are being compared cannot be their own source.
      if (at.document == own_document) text = text.first(text.size() - std::min(text.size(), kComparedLen));
      if (at.offset < text.size()) visit(text, at.offset, session.document(at.document).form);
      entry = session.chains().previous(entry, level);
    }
  }
}

}  // namespace

CopySearch::Source CopySearch::find(const LiveText& live_text, uint32_t own_document, const TokenTraits& traits) {
  const Document& own = live_text.session_corpus.document(own_document);
  Tokens written = last(Tokens(own.tokens).subspan(own.output_start), kComparedLen);
  // A context has one longest exact match in text as it came, and one in text that was indexed in another spelling.
  struct Matches {
    uint32_t plain = 0;
    uint32_t spelled = 0;
    size_t respelled_left = 0;  // A smooth match in respelled text has at most this many tokens left to copy.

    uint32_t longest() const { return std::max(plain, spelled); }
  };
  auto matches_of = [&](Tokens context) {
    Matches found;
    each_occurrence(live_text, own_document, context, HashChains::kLengths.size(),
                    [&](Tokens text, uint32_t offset, uint32_t form) {
                      uint32_t len = common_suffix(text.first(offset), context, 0);
                      uint32_t& longest = form ? found.spelled : found.plain;
                      longest = std::max(longest, len);
                      if (form == kRespelledForm && len >= kSmoothMatch)
                        found.respelled_left = std::max(found.respelled_left, text.size() - offset);
                    });
    return found;
  };
  Matches at_end = matches_of(written);
  bool is_running_out =
      at_end.respelled_left > 0 && at_end.respelled_left < kMinRespelledLeft && at_end.plain < at_end.spelled;
  if (!is_running_out && at_end.longest() >= kSmoothMatch) return {};

  Source best;
  int best_score = kMinWordsToGuess - 1;
  Tokens copied;  // This spans the written words that `best` also has, from the first to the last.
  for (size_t back = 0; back < std::min(kMaxTokensBack, written.size()); ++back) {
    Tokens context = written.first(written.size() - back);
    each_occurrence(live_text, own_document, context, 3, [&](Tokens text, uint32_t offset, uint32_t form) {
      if (form != 0) return;
      auto written_end = written.end() - back;
      auto source_end = text.begin() + offset;
      follow(written_end, written.end(), source_end, text.end(), traits);
      auto written_start = std::make_reverse_iterator(written_end);
      auto source_start = std::make_reverse_iterator(source_end);
      int score = follow(written_start, written.rend(), source_start, text.rend(), traits);
      if (score <= best_score) return;
      best_score = score;
      best = {written, text, static_cast<size_t>(source_end - text.begin())};
      copied = {written_start.base(), written_end};
    });
  }
  Tokens after = {copied.empty() ? written.end() : copied.end(), written.end()};
  if (copied.empty() || std::ranges::any_of(after, [&](Token token) { return traits.word(token); })) return {};
  Matches at_word = matches_of(written.first(written.size() - after.size()));
  size_t end = own.tokens.size() - after.size();
  bool is_copy = best_score >= kMinWords;
  bool differs_between_words = is_copy && at_word.longest() < copied.size() && end - at_word.longest() >= reported_at_;
  // An escape, or a line that ends before the source's padding, shows a spelling before the next word does. Any other
  // sign is more likely an edit.
  Tokens source_signs = first(best.text.subspan(best.end), after.size());
  bool has_telling_sign =
      !after.empty() &&
      (traits.has_backslash(after.back()) ||
       (traits.ends_line(after.back()) && !source_signs.empty() && traits.is_indentation(source_signs.back())));
  bool breaks_at_sign = is_copy && has_telling_sign && at_end.longest() <= after.size() && end >= sign_reported_at_;
  // A session that wrote its last copy in another spelling is likely to do so again.
  bool is_worth_a_guess =
      live_text.has_respelled && at_word.spelled < at_word.plain && end - copied.size() >= reported_at_;
  best.is_confirmed = is_running_out && best.text.size() - best.end > at_end.respelled_left + kSmoothMatch;
  if (!differs_between_words && !breaks_at_sign && !is_worth_a_guess && !best.is_confirmed) return {};
  reported_at_ = end;
  if (breaks_at_sign) sign_reported_at_ = own.tokens.size();
  return best;
}

}  // namespace agspec
