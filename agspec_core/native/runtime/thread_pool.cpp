#include "runtime/thread_pool.h"

#include <sched.h>

#include <algorithm>

namespace agspec {
namespace {

constexpr size_t kItemsPerThread = 4;  // Waking a thread takes about as long as drafting for two requests.
constexpr size_t kMostThreads = 8;     // The rest of the machine is vLLM's.

size_t core_count() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : kMostThreads;
}

}  // namespace

void ThreadPool::Job::run() {
  for (size_t item = next++; item < count; item = next++) {
    try {
      work(item);
    } catch (...) {
      if (!has_failed.test_and_set()) failure = std::current_exception();
    }
    ++done;
  }
}

void ThreadPool::each(size_t count, std::function<void(size_t)> work) {
  static const size_t cores = core_count();
  size_t threads = std::min({count / kItemsPerThread, cores, kMostThreads});
  auto job = std::shared_ptr<Job>(new Job{count, std::move(work)});
  if (threads > 1) {
    std::lock_guard lock(mutex_);
    job_ = job;
  }
  try {
    while (helpers_.size() + 1 < threads) helpers_.emplace_back(std::bind_front(&ThreadPool::help, this));
  } catch (const std::system_error&) {
    // No more threads could be started, so the caller does more of the work.
  }
  for (size_t woken = 1; woken < threads; ++woken) posted_.notify_one();
  job->run();
  while (job->done < count) std::this_thread::yield();
  if (job->failure) std::rethrow_exception(job->failure);
}

void ThreadPool::help(std::stop_token stop) {
  std::unique_lock lock(mutex_);
  while (posted_.wait(lock, stop, [&] { return job_ && job_->next < job_->count; })) {
    std::shared_ptr<Job> job = job_;
    lock.unlock();
    job->run();
    lock.lock();
  }
}

}  // namespace agspec
