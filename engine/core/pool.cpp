#include "engine/core/pool.hpp"

#include <algorithm>
#include <new>

namespace gradsan::detail {

/// Opens a thread's free lists, and empties and closes them when the thread ends.
struct PoolLifetime {
#if defined(__SANITIZE_ADDRESS__)
  static constexpr std::size_t bytes_per_list = 0;  // Reuse would hide dangling pointers from the sanitizer.
#else
  static constexpr std::size_t bytes_per_list = std::size_t{2} << 20;
#endif

  PoolLifetime() {
    for (std::size_t i = 1; i <= Pool::size_class(Pool::largest); ++i) {
      Pool::lists[i].room = bytes_per_list / (i * Pool::granule);
    }
  }
  ~PoolLifetime() {
    for (Pool::FreeList& list : Pool::lists) {
      while (Pool::Block* block = list.first) {
        list.first = block->next;
        ::operator delete(static_cast<void*>(block));
      }
      list.room = 0;
    }
  }
};

void* Pool::allocate_new(std::size_t bytes) {
  static thread_local const PoolLifetime lifetime;
  return ::operator new(bytes <= largest ? size_class(bytes) * granule : bytes);
}

}  // namespace gradsan::detail
