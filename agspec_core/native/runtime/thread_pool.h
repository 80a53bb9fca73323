#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace agspec {

// Shares a loop between the caller and helper threads, which start when first needed and sleep between loops.
class ThreadPool {
 public:
  // Calls `work` with each number below `count`, in no order, and rethrows its first exception.
  // The caller does whatever no helper has taken, so a helper that wakes late costs nothing.
  void each(size_t count, std::function<void(size_t)> work);

 private:
  struct Job {
    const size_t count;
    const std::function<void(size_t)> work;
    std::atomic<size_t> next = 0, done = 0;
    std::atomic_flag has_failed = {};
    std::exception_ptr failure = nullptr;

    void run();
  };

  void help(std::stop_token stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::shared_ptr<Job> job_;
  // The threads are declared last, so that they are joined before the rest is destroyed.
  std::vector<std::jthread> helpers_;
};

}  // namespace agspec
