// Objects that keep their address until the pool ends.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

namespace gradsan::trace {

// Large blocks ask for huge pages: with a million live nodes, page faults would otherwise cost as much as
// parsing.
template <class T>
class Pool {
 public:
  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() {
    for (const Block& block : blocks_) {
      std::destroy_n(block.objects, block.used);
      ::operator delete(block.objects, alignment_of(block.bytes));
    }
  }

  T* make() {
    if (blocks_.empty() || (blocks_.back().used + 1) * sizeof(T) > blocks_.back().bytes) add_block();
    Block& block = blocks_.back();
    T* object = new (block.objects + block.used) T();
    ++block.used;
    return object;
  }

 private:
  static constexpr std::size_t huge_page = std::size_t{2} << 20;
  struct Block {
    T* objects = nullptr;
    std::size_t bytes = 0;
    std::size_t used = 0;
  };

  static std::align_val_t alignment_of(std::size_t bytes) {
    return std::align_val_t{bytes >= huge_page ? huge_page : alignof(std::max_align_t)};
  }

  void add_block() {
    const std::size_t bytes =
        blocks_.empty() ? huge_page / 64 : std::min(4 * blocks_.back().bytes, 8 * huge_page);
    blocks_.reserve(blocks_.size() + 1);
    void* memory = ::operator new(bytes, alignment_of(bytes));
#ifdef MADV_HUGEPAGE
    if (bytes >= huge_page) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    blocks_.push_back({static_cast<T*>(memory), bytes});
  }

  std::vector<Block> blocks_;
};

}  // namespace gradsan::trace
