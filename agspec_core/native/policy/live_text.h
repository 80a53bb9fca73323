#pragma once

#include <atomic>

#include "index/workspace.h"
#include "policy/token_stats.h"

namespace agspec {

// What a policy sees of one session or group. Not thread-safe: runtime/live_index.h owns it, with its lock.
struct LiveText {
  explicit LiveText(IndexKind kind)
      : index_kind(kind),
        session_corpus(kind),
        workspace(kind),
        token_stats(kind == IndexKind::kHashChains ? std::make_unique<TokenStats>() : nullptr) {}

  static inline std::atomic<uint64_t> count = 0;
  uint64_t id = ++count;
  std::atomic<uint64_t> salt_hash = 0;      // It shares replies only with sessions that have the same.
  std::atomic<bool> has_respelled = false;  // Its latest copy was in another spelling than the source's.
  const IndexKind index_kind;
  LiveCorpus session_corpus;
  Workspace workspace;
  const std::unique_ptr<TokenStats> token_stats;  // Only for hash chains.
};

}  // namespace agspec
