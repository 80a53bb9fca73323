#include "policy/voters.h"

#include <bit>

namespace agspec {
namespace {

constexpr size_t kLevels = HashChains::kLengths.size();
// A lookup visits this many entries in the hash chain of each length. Twice as many add 0.1% to the speed-up.
constexpr std::array<uint32_t, kLevels> kSessionDepths = {6, 6, 4, 4, 4};
constexpr std::array<uint32_t, kLevels> kWorkspaceDepths = {2, 2, 2, 2, 2};
constexpr std::array<uint32_t, kLevels> kSharedDepths = {6, 8, 6, 4, 3};
constexpr uint32_t kGlobalVoters = 16;
constexpr uint32_t kAgreementLen = 24;
constexpr uint32_t kMinEditedMatch = 6;  // Current text must match this many tokens to overrule outdated text.
constexpr uint32_t kMaxOwnSkips = 24;
constexpr uint32_t kSharedAgeUnit = 16;  // Ages in the shared corpus count in units of this many tokens.
constexpr uint32_t kMaxVariants = 12;
constexpr uint32_t kVariantDepth = 2;
constexpr uint32_t kMaxMatchForVariants = 1;
constexpr uint32_t kResumeReach = 96;  // A copy may resume up to this many tokens after where it broke off.
constexpr uint32_t kResumers = 3;

// Gives the session corpus the workspace's interface, so that `walk` can read both.
struct SessionChains {
  const HashChains& chains;
  uint32_t latest(uint64_t hash, size_t) const { return chains.latest(hash); }
  uint32_t previous(uint32_t entry, size_t level) const { return chains.previous(entry, level); }
  Occurrence at(uint32_t entry) const { return chains.at(entry); }
};

bool has_next(Tokens text, uint32_t offset) { return offset < text.size() && text[offset] < kTokenLimit; }

uint32_t agreement_of(Tokens a, Tokens b) {
  uint32_t bits = 0;
  if (size_t len = std::min(a.size(), b.size()); len < kAgreementLen) {
    for (size_t k = 0; k < len; ++k) bits |= uint32_t{from_end(a, k) == from_end(b, k)} << k;
    return bits;
  }
  // This loop runs forwards, with a table of masks, so that it vectorises.
  static constexpr auto kMasks = [] {
    std::array<uint32_t, kAgreementLen> masks;
    for (uint32_t i = 0; i < kAgreementLen; ++i) masks[i] = 1u << (kAgreementLen - 1 - i);
    return masks;
  }();
  const Token* left = a.last(kAgreementLen).data();
  const Token* right = b.last(kAgreementLen).data();
  for (uint32_t i = 0; i < kAgreementLen; ++i) bits |= kMasks[i] & -uint32_t{left[i] == right[i]};
  return bits;
}

}  // namespace

// Caches are cold after a forward pass, so all places are found first and their text is prefetched together.
void Voters::gather(Tokens context) {
  HashChains::Hashes hashes = HashChains::hashes(context);
  for (const LiveCorpus* corpus : {&live_text_.session_corpus, &live_text_.workspace.pieces()})
    for (uint64_t hash : hashes) corpus->chains().prefetch(hash);
  HashChains::Hashes shared_hashes =
      shared_ && live_text_.salt_hash ? HashChains::hashes(context, live_text_.salt_hash) : hashes;
  if (shared_)
    for (const auto& generation : shared_->generations())
      for (uint64_t hash : shared_hashes) generation->corpus.chains().prefetch(hash);
  thread_local std::vector<Found> found;
  found.clear();
  walk(kSessionCorpus, SessionChains{live_text_.session_corpus.chains()}, hashes, found);
  walk(kWorkspaceCorpus, live_text_.workspace, hashes, found);
  if (shared_) walk_shared(shared_hashes, found);
  if (global_) {
    thread_local std::vector<uint32_t> offsets;
    offsets.clear();
    global_->nearest(context, kGlobalVoters, offsets);
    for (uint32_t offset : offsets) found.push_back({{kGlobalCorpus, 0, offset}, 0, kSampled});
  }
  for (const Found& each : found) {
    Tokens before = first(text_at(each.place), each.place.offset);
    __builtin_prefetch(last(before, kAgreementLen).data());
    __builtin_prefetch(before.data() + before.size());
  }
  for (const Found& each : found) add(each, context, 1);
}

void Voters::gather_variants(Tokens context, const TokenTraits& traits) {
  if (std::ranges::any_of(voters_, [](const Voter& voter) { return voter.match_len > kMaxMatchForVariants; })) return;
  Token variant = context.back();
  for (uint32_t count = 0; count < kMaxVariants; ++count) {
    variant = traits.next_variant(variant);
    if (variant == context.back()) break;
    const HashChains& index = live_text_.session_corpus.chains();
    uint32_t entry = index.latest(HashChains::hashes({&variant, 1})[0]);
    for (uint32_t rank = 0; entry != kNone && rank < kVariantDepth; ++rank) {
      Occurrence at = index.at(entry);
      add({{kSessionCorpus, at.document, at.offset}, index.size() - entry, rank ? kLaterVariant : kVariant}, context,
          0);
      entry = index.previous(entry, 0);
    }
  }
}

// All chains go a step at a time, so that their cache misses overlap.
template <class Chains>
void Voters::walk(Corpus corpus, const Chains& chains, const HashChains::Hashes& hashes,
                  std::vector<Found>& found) const {
  const auto& depths = corpus == kSessionCorpus ? kSessionDepths : kWorkspaceDepths;
  uint32_t size =
      (corpus == kSessionCorpus ? live_text_.session_corpus : live_text_.workspace.pieces()).chains().size();
  std::array<uint32_t, kLevels> entries;
  for (size_t level = 0; level < kLevels; ++level) entries[level] = chains.latest(hashes[level], level);
  for (uint32_t rank = 0; rank < depths[0]; ++rank)
    for (size_t level = 0; level < kLevels && rank < depths[level]; ++level) {
      uint32_t entry = entries[level];
      if (entry == kNone) continue;
      Occurrence at = chains.at(entry);
      found.push_back({{corpus, at.document, at.offset}, size - entry, static_cast<uint8_t>(std::bit_width(rank))});
      if (rank + 1 < depths[level]) entries[level] = chains.previous(entry, level);
    }
}

// The shared corpus has all sessions' replies. This session's are skipped, as they already vote from its own corpus.
void Voters::walk_shared(const HashChains::Hashes& hashes, std::vector<Found>& found) const {
  std::array<uint32_t, kLevels> ranks{};
  std::array<uint32_t, kLevels> skips{};
  std::array<uint32_t, kLevels> entries;
  uint32_t newer = 0;
  for (const auto& generation : shared_->generations()) {
    const HashChains& index = generation->corpus.chains();
    auto is_open = [&](size_t level) { return ranks[level] < kSharedDepths[level] && skips[level] < kMaxOwnSkips; };
    for (size_t level = 0; level < kLevels; ++level)
      entries[level] = is_open(level) ? index.latest(hashes[level]) : kNone;
    bool goes_on = true;
    while (goes_on) {
      goes_on = false;
      for (size_t level = 0; level < kLevels; ++level) {
        uint32_t entry = entries[level];
        if (entry == kNone || !is_open(level)) continue;
        Occurrence at = index.at(entry);
        if (generation->authors[at.document] == live_text_.id) {
          skips[level] += 1;
        } else {
          found.push_back({{kSharedCorpus, generation->first_document + at.document, at.offset},
                           (newer + index.size() - entry) / kSharedAgeUnit,
                           static_cast<uint8_t>(std::bit_width(ranks[level]))});
          ranks[level] += 1;
        }
        entries[level] = index.previous(entry, level);
        goes_on = true;
      }
    }
    newer += index.size();
  }
}

void Voters::resume(Place left, Tokens context) {
  Tokens text = first(text_at(left), size_t{left.offset} + kResumeReach);
  uint32_t count = 0;
  for (uint32_t offset = std::max(left.offset, 1u) - 1; offset < text.size() && count < kResumers; ++offset) {
    if (text[offset] != context.back()) continue;
    ++count;
    add({{left.corpus, left.document, offset + 1}, 0, count > 1 ? kResumedLater : kResumed}, context, 1);
  }
}

Tokens Voters::text_at(Place place) const {
  if (place.corpus == kGlobalCorpus) return global_ ? global_->text() : Tokens();
  if (place.corpus == kSharedCorpus) {
    const Document* reply = shared_ ? shared_->find(place.document) : nullptr;
    // The chains' hashes can collide across salts, so the reply's own salt hash is checked too.
    return reply && reply->salt_hash == live_text_.salt_hash ? Tokens(reply->tokens) : Tokens();
  }
  if (place.corpus == kWorkspaceCorpus) return live_text_.workspace.text(place.document);
  return place.corpus == kNoCorpus ? Tokens() : Tokens(live_text_.session_corpus.document(place.document).tokens);
}

void Voters::add(const Found& found, Tokens context, uint32_t min_len) {
  Place place = found.place;
  for (Voter& voter : voters_) {
    if (voter.place.offset != place.offset || voter.place != place) continue;
    voter.route = std::min(voter.route, found.route);
    return;
  }
  Tokens text = text_at(place);
  if (voters_.size() == kMax || !has_next(text, place.offset)) return;

  Tokens before = text.first(place.offset);
  uint32_t agreement = agreement_of(before, context);
  uint32_t match_len = std::countr_one(agreement);
  if (match_len < min_len) return;
  if (match_len == kAgreementLen) match_len = common_suffix(before, last(context, kMaxMatch), match_len);

  Source source = place.corpus == kSharedCorpus ? kShared : kGlobal;
  uint32_t form = 0;
  uint32_t reply_start = source == kShared ? 0 : kNone;
  bool is_edited = false;
  bool is_foreign = false;
  if (place.corpus == kWorkspaceCorpus) {
    const Workspace::File& file = live_text_.workspace.file(place.document);
    form = file.form;
    source = form ? kFileForm : kFile;
    is_edited = file.editors & member_;
    is_foreign = !(file.holders & member_);
  } else if (place.corpus == kSessionCorpus) {
    const Document& document = live_text_.session_corpus.document(place.document);
    form = document.form;
    reply_start = document.output_start;
    if (place.offset < document.output_start)
      source = form ? kRespelled : kPrompt;
    else
      source = place.document == own_document_ ? kThisOutput : kEarlierOutput;
  }
  voters_.push_back(
      {text, place, form, reply_start, found.age, match_len, agreement, found.route, source, is_edited, is_foreign});
}

void Voters::drop_outdated() {
  auto overrule = [&](auto is_current, auto is_doubtful) {
    const Voter* best = nullptr;
    for (const Voter& voter : voters_)
      if (is_current(voter) && voter.match_len >= (best ? best->match_len : kMinEditedMatch)) best = &voter;
    if (!best) return;
    std::erase_if(voters_, [&, len = best->match_len, next = best->next()](const Voter& voter) {
      return is_doubtful(voter) && voter.match_len <= len && voter.next() != next;
    });
  };
  overrule([](const Voter& each) { return each.is_edited; },
           [](const Voter& each) { return each.source == kPrompt || each.source == kRespelled; });
  overrule([](const Voter& each) { return each.place.corpus == kWorkspaceCorpus && !each.is_foreign; },
           [](const Voter& each) { return each.is_foreign; });
  if (live_text_.has_respelled)
    overrule([](const Voter& each) { return each.source == kRespelled; },
             [](const Voter& each) { return each.source == kPrompt || each.source == kFile; });
}

void Voters::advance(Token token) {
  std::erase_if(voters_, [&](const Voter& voter) {
    return voter.next() != token || !has_next(voter.text, voter.place.offset + 1);
  });
  for (Voter& voter : voters_) {
    voter.place.offset += 1;
    voter.match_len = std::min(voter.match_len + 1, kMaxMatch);
    voter.agreement = (voter.agreement << 1 | 1) & ((1u << kAgreementLen) - 1);
  }
}

}  // namespace agspec
