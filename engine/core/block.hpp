// Memory for tensor elements. Large blocks are cached, since fresh pages cost more than most ops.
#pragma once

#include <cstddef>
#include <utility>

#include "engine/core/pool.hpp"

namespace gradsan::detail {

class Block {
 public:
  Block() = default;
  /// Uninitialised. Throws Error if the memory is not available or over the limit.
  explicit Block(std::size_t bytes) : capacity_(bytes < 8 ? 8 : bytes) {
    data_ = static_cast<std::byte*>(is_small() ? Pool::allocate(capacity_) : allocate_large(capacity_));
  }
  Block(Block&& other) noexcept : data_(std::exchange(other.data_, nullptr)), capacity_(other.capacity_) {}
  Block& operator=(Block other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~Block() {
    if (data_ == nullptr) return;
    is_small() ? Pool::release(data_, capacity_) : release_large(data_, capacity_);
  }

  std::byte* data() const { return data_; }

 private:
  bool is_small() const { return capacity_ <= Pool::largest; }
  /// Rounds `bytes` up to its size class.
  static void* allocate_large(std::size_t& bytes);
  static void release_large(void* memory, std::size_t bytes) noexcept;

  std::byte* data_ = nullptr;
  std::size_t capacity_ = 0;
};

void set_memory_limit(std::size_t bytes);

}  // namespace gradsan::detail
