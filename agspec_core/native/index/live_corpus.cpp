#include "index/live_corpus.h"

#include "index/suffix_automaton.h"
#include "index/suffix_tree.h"

namespace agspec {

LiveCorpus::LiveCorpus(IndexKind kind) {
  if (kind == IndexKind::kSuffixTree)
    index_ = std::make_unique<SuffixTree>();
  else if (kind == IndexKind::kHashChains)
    index_ = std::make_unique<HashChains>();
  else
    index_ = std::make_unique<SuffixAutomaton>();
}

uint32_t LiveCorpus::open(Tokens lead, uint32_t form, size_t room, uint64_t salt_hash) {
  if (form >= kFormCount) throw std::invalid_argument("unknown form");
  auto document = static_cast<uint32_t>(documents_.size());
  documents_.push_back(
      {.tokens = {}, .lead = static_cast<uint32_t>(lead.size()), .form = form, .salt_hash = salt_hash});
  reserve(document, lead.size() + room);
  append(document, lead);
  return document;
}

void LiveCorpus::append(uint32_t document, Tokens tokens, size_t unindexed) {
  std::vector<Token>& held = documents_[document].tokens;
  if (size_t size = held.size() + tokens.size(); size > held.capacity()) reserve(document, size + size / 8 + 64);
  held.insert(held.end(), tokens.begin(), tokens.begin() + unindexed);
  for (Token token : tokens.subspan(unindexed)) {
    held.push_back(token);
    index_->extend(documents_, document);
  }
  token_count_ += tokens.size();
}

void LiveCorpus::reserve(uint32_t document, size_t room) {
  std::vector<Token>& tokens = documents_[document].tokens;
  room_ += room - tokens.capacity();
  tokens.reserve(room);
}

}  // namespace agspec
