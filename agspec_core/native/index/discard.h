#pragma once

#include <system_error>
#include <thread>

namespace agspec {

// Drops `owner`, which holds an index of `bytes`. From 1 MiB another thread does so, since freeing takes milliseconds
// that no decoding step should wait for.
template <class Owner>
void discard(Owner owner, size_t bytes) {
  if (bytes < (1 << 20)) return;
  try {
    std::thread([held = std::move(owner)] {}).detach();
  } catch (const std::system_error&) {
    // No thread could be started, so the calling thread has freed the index.
  }
}

}  // namespace agspec
