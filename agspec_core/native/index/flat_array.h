#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <new>
#include <type_traits>

namespace agspec {

// This vector grows with realloc. The allocator remaps large blocks instead of copying them, so
// growth neither stalls a step nor doubles the resident memory. Growth invalidates references.
template <class T>
class FlatArray {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  FlatArray() = default;
  FlatArray(const FlatArray&) = delete;
  FlatArray& operator=(const FlatArray&) = delete;
  ~FlatArray() { std::free(items_); }

  // Returns the index of the first copy.
  uint32_t append(T item, uint32_t copies = 1) {
    size_t size = size_t{size_} + copies;
    if (size > capacity_) reserve(std::max(size, capacity_ + capacity_ / 8 + 64));
    std::fill_n(items_ + size_, copies, item);
    size_ = static_cast<uint32_t>(size);
    return size_ - copies;
  }

  T& operator[](uint32_t index) { return items_[index]; }
  const T& operator[](uint32_t index) const { return items_[index]; }
  uint32_t size() const { return size_; }
  size_t bytes() const { return capacity_ * sizeof(T); }

 private:
  void reserve(size_t capacity) {
    void* items = capacity < UINT32_MAX ? std::realloc(items_, capacity * sizeof(T)) : nullptr;
    if (!items) throw std::bad_alloc();
    items_ = static_cast<T*>(items);
    capacity_ = capacity;
  }

  T* items_ = nullptr;
  uint32_t size_ = 0;
  size_t capacity_ = 0;
};

}  // namespace agspec
