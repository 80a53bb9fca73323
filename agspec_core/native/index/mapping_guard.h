#pragma once

#include <span>

namespace agspec {

// Reading a mapped file past its end raises SIGBUS, as happens when someone writes over the file in place. While a
// guard exists, such a read replaces the whole mapping with zeros instead of ending the process.
class MappingGuard {
 public:
  // `mapping` is all of one mmap, which must outlast the guard.
  explicit MappingGuard(std::span<const std::byte> mapping);
  MappingGuard(const MappingGuard&) = delete;
  ~MappingGuard();

 private:
  size_t slot_;  // This is the mapping's place in the table that the signal handler searches.
};

}  // namespace agspec
