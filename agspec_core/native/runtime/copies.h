#pragma once

#include <condition_variable>
#include <deque>
#include <optional>

#include "runtime/live_index.h"

namespace agspec {

// A request's latest tokens, `written`, repeat the words of `source` with other indentation, escapes or line prefixes.
struct Copy {
  std::shared_ptr<LiveIndex> index;
  std::vector<Token> written, source;
  size_t copied_len;  // This many tokens of `source` reach up to the last word in `written`.
};

// This thread-safe queue feeds the thread that respells: it indexes the rest of `source` as the request would write it.
class CopyQueue {
 public:
  // If the respelling thread falls behind, the oldest copies are dropped, which costs their requests only speed.
  void put(Copy copy) {
    std::lock_guard lock(mutex_);
    if (copies_.size() == kMaxCopies) copies_.pop_front();
    copies_.push_back(std::move(copy));
    has_copies_.notify_one();
  }
  // Each call also reports that the copy taken before has been dealt with.
  std::optional<Copy> take(double timeout_s) {
    std::unique_lock lock(mutex_);
    is_respelling_ = false;
    if (copies_.empty()) is_idle_.notify_all();
    if (copies_.empty() && timeout_s > 0) has_copies_.wait_for(lock, std::chrono::duration<double>(timeout_s));
    if (copies_.empty()) return {};
    Copy copy = std::move(copies_.front());
    copies_.pop_front();
    is_respelling_ = true;
    return copy;
  }
  void wait_until_idle(double timeout_s) {
    std::unique_lock lock(mutex_);
    is_idle_.wait_for(lock, std::chrono::duration<double>(timeout_s),
                      [&] { return copies_.empty() && !is_respelling_; });
  }

 private:
  static constexpr size_t kMaxCopies = 32;

  std::mutex mutex_;
  std::condition_variable has_copies_, is_idle_;
  bool is_respelling_ = false;
  std::deque<Copy> copies_;
};

}  // namespace agspec
