#include "index/mapping_guard.h"

#include <signal.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <stdexcept>

namespace agspec {
namespace {

struct Guarded {
  std::atomic<uintptr_t> start, size;
};
std::array<Guarded, 256> guarded;
struct sigaction earlier_handler;

bool map_zeros(const Guarded& range) {
  return mmap(reinterpret_cast<void*>(range.start.load()), range.size, PROT_READ,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

void on_bus_error(int number, siginfo_t* info, void*) {
  for (const Guarded& range : guarded)
    if (info->si_code > 0 && reinterpret_cast<uintptr_t>(info->si_addr) - range.start < range.size && map_zeros(range))
      return;
  sigaction(number, &earlier_handler, nullptr);  // No guard could handle the signal, so the earlier handler gets it.
  raise(number);
}

}  // namespace

MappingGuard::MappingGuard(std::span<const std::byte> mapping) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_handler);
  });
  for (slot_ = 0; slot_ < guarded.size(); ++slot_)
    if (uintptr_t none = 0; guarded[slot_].start.compare_exchange_strong(none, uintptr_t(mapping.data()))) {
      guarded[slot_].size = mapping.size();
      return;
    }
  throw std::runtime_error("too many corpus files are open");
}

MappingGuard::~MappingGuard() {
  guarded[slot_].size = 0;
  guarded[slot_].start = 0;
}

}  // namespace agspec
