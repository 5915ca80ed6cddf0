// Small blocks from per-thread free lists. An op on tiny tensors is mostly allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace gradsan::detail {

class Pool {
 public:
  static constexpr std::size_t largest = 1024;

  static void* allocate(std::size_t bytes) {
    if (bytes <= largest) {
      FreeList& list = lists[size_class(bytes)];
      if (Block* block = list.first) {
        list.first = block->next;
        ++list.room;
        return block;
      }
    }
    return allocate_new(bytes);
  }

  /// `bytes` as given to `allocate`, in any thread.
  static void release(void* memory, std::size_t bytes) noexcept {
    if (bytes <= largest) {
      FreeList& list = lists[size_class(bytes)];
      if (list.room > 0) {
        --list.room;
        list.first = std::construct_at(static_cast<Block*>(memory), Block{list.first});
        return;
      }
    }
    ::operator delete(memory);
  }

 private:
  friend struct PoolLifetime;
  struct Block {
    static void* operator new(std::size_t, void* place) { return place; }
    Block* next;
  };
  struct FreeList {
    Block* first;
    std::int64_t room;
  };
  static constexpr std::size_t granule = 64;
  static constexpr std::size_t size_class(std::size_t bytes) { return (bytes + granule - 1) / granule; }
  static void* allocate_new(std::size_t bytes);

  static inline thread_local constinit FreeList lists[largest / granule + 1] = {};
};

/// Makes `new` and `delete` of a class use the pool.
struct Pooled {
  static void* operator new(std::size_t bytes) { return Pool::allocate(bytes); }
  static void operator delete(void* memory, std::size_t bytes) noexcept { Pool::release(memory, bytes); }
};

}  // namespace gradsan::detail
