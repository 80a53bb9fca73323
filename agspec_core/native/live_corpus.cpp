#include "live_corpus.h"

#include "suffix_automaton.h"
#include "suffix_tree.h"

namespace agspec {

LiveCorpus::LiveCorpus(Engine engine) {
  if (engine == Engine::kSuffixTree)
    index_ = std::make_unique<SuffixTree>();
  else if (engine == Engine::kRecent)
    index_ = std::make_unique<RecentIndex>();
  else
    index_ = std::make_unique<SuffixAutomaton>();
}

uint32_t LiveCorpus::open(Tokens lead, uint32_t form) {
  auto document = static_cast<uint32_t>(documents_.size());
  documents_.push_back({.tokens = {}, .lead = static_cast<uint32_t>(lead.size()), .form = form});
  append(document, lead);
  return document;
}

void LiveCorpus::append(uint32_t document, Tokens tokens) {
  for (Token token : tokens) {
    documents_[document].tokens.push_back(token);
    index_->extend(documents_, document);
  }
  token_count_ += tokens.size();
}

size_t LiveCorpus::bytes() const {
  size_t total = index_->bytes() + documents_.capacity() * sizeof(Document);
  for (const Document& document : documents_) total += document.tokens.capacity() * sizeof(Token);
  return total;
}

}  // namespace agspec
