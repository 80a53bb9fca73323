#pragma once

#include <deque>

#include "index/discard.h"
#include "index/live_corpus.h"

namespace agspec {

// Holds all sessions' finished replies, within a bound. An index cannot forget a document, so replies are kept in
// generations, and the oldest is dropped whole. Documents are numbered across generations. The class is not
// thread-safe.
class SharedCorpus {
 public:
  static constexpr size_t kGenerations = 4;
  struct Generation {
    LiveCorpus corpus{IndexKind::kHashChains};
    uint32_t first_document = 0;
    std::vector<uint64_t> authors;  // Each document's author is the id of the session that wrote it.
  };

  explicit SharedCorpus(size_t max_bytes) : generation_bytes_(max_bytes / kGenerations) {}

  // Starts a reply, and returns as much of it as may be appended. Only lookups with the same `salt_hash` find it.
  Tokens open(Tokens reply, uint64_t author, uint64_t salt_hash) {
    reply = first(reply, generation_bytes_ / kMostBytesPerToken);
    if (generations_.empty() || newest().corpus.bytes() + reply.size() * kMostBytesPerToken > generation_bytes_) {
      if (generations_.size() == kGenerations) {
        discard(std::move(generations_.back()), generation_bytes_);
        generations_.pop_back();
      }
      generations_.push_front(std::make_unique<Generation>());
      newest().first_document = document_count_;
    }
    newest().corpus.open({}, 0, reply.size(), salt_hash);
    newest().authors.push_back(author);
    document_count_ += 1;
    return reply;
  }
  void append(Tokens tokens) { newest().corpus.append(newest().authors.size() - 1, tokens); }

  // The newest generation comes first.
  const std::deque<std::unique_ptr<Generation>>& generations() const { return generations_; }
  // Returns null once the document's generation has been dropped.
  const Document* find(uint32_t document) const {
    for (const auto& each : generations_)
      if (uint32_t index = document - each->first_document; index < each->authors.size())
        return &each->corpus.document(index);
    return nullptr;
  }
  uint32_t first_document() const { return generations_.empty() ? 0 : generations_.back()->first_document; }
  uint32_t document_count() const { return document_count_; }
  size_t token_count() const {
    size_t total = 0;
    for (const auto& each : generations_) total += each->corpus.token_count();
    return total;
  }
  size_t bytes() const {
    size_t total = 0;
    for (const auto& each : generations_) total += each->corpus.bytes();
    return total;
  }

 private:
  static constexpr size_t kMostBytesPerToken = 100;

  Generation& newest() { return *generations_.front(); }

  size_t generation_bytes_;
  std::deque<std::unique_ptr<Generation>> generations_;
  uint32_t document_count_ = 0;
};

}  // namespace agspec
