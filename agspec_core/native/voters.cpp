#include "voters.h"

namespace agspec {
namespace {

// How far to walk each of RecentIndex's chains.
constexpr std::array<uint32_t, RecentIndex::kLengths.size()> kSessionDepths = {12, 8, 6, 4, 4};
constexpr std::array<uint32_t, RecentIndex::kLengths.size()> kWorkspaceDepths = {2, 2, 2, 2, 2};
constexpr uint32_t kGlobalVoters = 16;
constexpr uint32_t kAgreementLen = 24;

bool has_next(Tokens text, uint32_t offset) { return offset < text.size() && text[offset] < kTokenLimit; }

}  // namespace

void Voters::gather(Tokens context) {
  RecentIndex::Hashes hashes = RecentIndex::hashes(context);
  gather_live(kSessionCorpus, context, hashes);
  gather_live(kWorkspaceCorpus, context, hashes);
  if (global_) {
    thread_local std::vector<uint32_t> offsets;
    offsets.clear();
    global_->nearest(context, kGlobalVoters, offsets);
    for (uint32_t offset : offsets) add({kGlobalCorpus, 0, offset}, context, 0, 0, 1);
  }
}

void Voters::gather_live(Corpus corpus, Tokens context, const RecentIndex::Hashes& hashes) {
  const RecentIndex& index = live(corpus).recent();
  const auto& depths = corpus == kSessionCorpus ? kSessionDepths : kWorkspaceDepths;
  for (size_t level = 0; level < hashes.size(); ++level) {
    uint32_t entry = index.latest(hashes[level]);
    if (entry == kNone) return;  // Nor does any longer run occur.
    for (uint32_t rank = 0; rank < depths[level] && entry != kNone; ++rank, entry = index.previous(entry, level)) {
      Occurrence at = index.at(entry);
      add({corpus, at.document, at.offset}, context, index.size() - entry, rank, 1);
    }
  }
}

void Voters::add(Place place, Tokens context, uint32_t age, uint32_t rank, uint32_t min_len) {
  for (Voter& voter : voters_) {
    if (voter.place != place) continue;
    voter.rank = std::min<uint32_t>(voter.rank, rank);
    return;
  }
  Tokens text;
  Source source = kGlobal;
  uint32_t form = 0;
  if (place.corpus == kGlobalCorpus) {
    text = global_->text();
  } else {
    const Document& document = live(place.corpus).document(place.document);
    text = document.tokens, form = document.form;
    if (place.corpus == kWorkspaceCorpus)
      source = form ? kFileForm : kFile;
    else if (place.offset < document.output_start)
      source = form ? kToolForm : kPrompt;
    else
      source = place.document == own_document_ ? kThisOutput : kEarlierOutput;
  }
  if (voters_.size() == kMax || !has_next(text, place.offset)) return;

  Tokens before = text.first(place.offset);
  uint32_t match_len = common_suffix(before, last(context, kMaxMatch), 0);
  if (match_len < min_len) return;
  uint32_t agreement = 0;
  for (size_t k = 0; k < std::min({size_t{kAgreementLen}, before.size(), context.size()}); ++k)
    agreement |= uint32_t{from_end(before, k) == from_end(context, k)} << k;
  voters_.push_back({text, place, form, age, match_len, agreement, static_cast<uint8_t>(rank), source});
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
