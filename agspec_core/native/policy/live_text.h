#pragma once

#include <atomic>

#include "index/workspace.h"
#include "policy/token_stats.h"

namespace agspec {

// A policy sees this much of one session or group. The struct is not thread-safe, so its owner LiveIndex has a lock.
struct LiveText {
  explicit LiveText(IndexKind kind)
      : index_kind(kind),
        session_corpus(kind),
        workspace(kind),
        token_stats(kind == IndexKind::kHashChains ? std::make_unique<TokenStats>() : nullptr) {}

  static inline std::atomic<uint64_t> count = 0;
  uint64_t id = ++count;
  std::atomic<uint64_t> salt_hash = 0;      // Sessions share replies only if their `cache_salt` is equal.
  std::atomic<bool> has_respelled = false;  // The session's latest copy was spelled differently from its source.
  const IndexKind index_kind;
  LiveCorpus session_corpus;
  Workspace workspace;
  // These statistics of the session's written tokens are null unless the index is hash chains, since only the
  // adaptive policy, which has that index, reads them.
  const std::unique_ptr<TokenStats> token_stats;
};

}  // namespace agspec
