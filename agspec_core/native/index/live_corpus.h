#pragma once

#include <memory>

#include "index/hash_chains.h"

namespace agspec {

// Holds documents that grow while they are served, and their index. The class is not thread-safe.
class LiveCorpus {
 public:
  explicit LiveCorpus(IndexKind kind);

  // Starts a document with room for `room` tokens, and returns its number. `lead` is the text just before it, in which
  // a match may begin. `form` labels its spelling, as in engine.proto. Hash chains keep documents apart by `salt_hash`,
  // a hash of vLLM's `cache_salt`.
  uint32_t open(Tokens lead, uint32_t form, size_t room, uint64_t salt_hash = 0);
  // The first `unindexed` tokens can be copied, but not looked up. Only hash chains allow a nonzero count.
  void append(uint32_t document, Tokens tokens, size_t unindexed = 0);
  // Marks where the prompt ends and the model's reply begins.
  void start_output(uint32_t document) { documents_[document].output_start = documents_[document].tokens.size(); }

  // `chains` requires IndexKind::kHashChains.
  const HashChains& chains() const { return static_cast<const HashChains&>(*index_); }
  HashChains& chains() { return static_cast<HashChains&>(*index_); }

  // `match`, `match_own` and `find` require a suffix automaton or a suffix tree. `match_own` is a faster `match` for a
  // context that ends with all of `document`.
  Match match(Tokens context, uint32_t min_len) const { return suffixes().match(documents_, context, min_len); }
  Match match_own(Tokens context, uint32_t document) const {
    return suffixes().match_own(documents_, context, document);
  }
  void find(Match match, std::vector<Occurrence>& found) const { suffixes().find(documents_, match, found); }

  // The returned tokens are valid until the next append.
  Tokens continuation(Occurrence at) const { return Tokens(documents_[at.document].tokens).subspan(at.offset); }
  const Document& document(uint32_t document) const { return documents_[document]; }

  size_t document_count() const { return documents_.size(); }
  size_t token_count() const { return token_count_; }
  size_t bytes() const { return index_->bytes() + documents_.capacity() * sizeof(Document) + room_ * sizeof(Token); }

 private:
  void reserve(uint32_t document, size_t room);
  const SuffixIndex& suffixes() const { return static_cast<const SuffixIndex&>(*index_); }

  Documents documents_;
  std::unique_ptr<Index> index_;
  size_t token_count_ = 0;
  size_t room_ = 0;  // This is the total capacity of the documents, in tokens.
};

}  // namespace agspec
