#include "engine/core/block.hpp"

#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <mutex>

#include "engine/core/errors.hpp"

namespace gradsan::detail {
namespace {

#if defined(__SANITIZE_ADDRESS__)
constexpr bool caching = false;  // Reuse and rounding would hide bad accesses from the sanitizer.
#else
constexpr bool caching = true;
#endif

constexpr size_t mapped_from = size_t{128} << 10;
constexpr size_t huge_pages_from = size_t{4} << 20;
constexpr size_t idle_allowance = size_t{64} << 20;
constexpr size_t steps_per_doubling = 8;

size_t round_to_class(size_t bytes) {
  const size_t step = std::bit_floor(bytes) / steps_per_doubling;
  return caching ? (bytes + step - 1) / step * step : bytes;
}

size_t class_of(size_t rounded) {
  return std::bit_width(rounded) * steps_per_doubling +
         rounded / (std::bit_floor(rounded) / steps_per_doubling) - steps_per_doubling;
}

void* obtain(size_t bytes) {
  if (!caching || bytes < mapped_from) return std::malloc(bytes);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
#ifdef MADV_HUGEPAGE
  if (bytes >= huge_pages_from) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  return memory;
}

void give_back(void* memory, size_t bytes) {
  if (!caching || bytes < mapped_from) {
    std::free(memory);
  } else {
    munmap(memory, bytes);
  }
}

/// Live and idle blocks together stay within the peak of the live ones, plus an eighth and an allowance.
class Cache {
 public:
  void* allocate(size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bytes > limit_ || live_ > limit_ - bytes) return nullptr;
    void* memory = pop(class_of(bytes));
    if (memory == nullptr) {
      const size_t peak = std::max(peak_, live_ + bytes);
      trim_to(std::min(peak + peak / 8 + idle_allowance, limit_) - live_ - bytes);
      memory = obtain(bytes);
    }
    if (memory == nullptr) {
      trim_to(0);
      memory = obtain(bytes);
    }
    if (memory != nullptr) peak_ = std::max(peak_, live_ += bytes);
    return memory;
  }

  void release(void* memory, size_t bytes) {
    const std::lock_guard lock(mutex_);
    live_ -= bytes;
    if (!caching) return give_back(memory, bytes);
    Idle*& first = lists_[class_of(bytes)];
    first = new (memory) Idle{first, bytes};
    idle_ += bytes;
  }

  void set_limit(size_t bytes) {
    const std::lock_guard lock(mutex_);
    limit_ = bytes;
  }
  size_t limit() {
    const std::lock_guard lock(mutex_);
    return limit_;
  }

 private:
  struct Idle {
    Idle* next;
    size_t bytes;
  };

  Idle* pop(size_t size_class) {
    Idle* block = lists_[size_class];
    if (block != nullptr) {
      lists_[size_class] = block->next;
      idle_ -= block->bytes;
    }
    return block;
  }

  void trim_to(size_t bytes) {
    for (size_t size_class = std::size(lists_); idle_ > bytes && size_class-- > 0;) {
      while (idle_ > bytes && lists_[size_class] != nullptr) {
        Idle* block = pop(size_class);
        give_back(block, block->bytes);
      }
    }
  }

  std::mutex mutex_;
  Idle* lists_[65 * steps_per_doubling] = {};
  size_t live_ = 0, idle_ = 0, peak_ = 0;
  size_t limit_ = size_t{1} << 46;
};

constinit Cache cache;

}  // namespace

void* Block::allocate_large(size_t& bytes) {
  const size_t wanted = bytes;
  bytes = round_to_class(bytes);
  if (void* memory = cache.allocate(bytes)) return memory;
  const size_t limit = cache.limit();
  if (limit >> 46 != 0) fail_as(ErrorKind::other, {"out of memory for a tensor of ", wanted, " bytes"});
  fail_as(ErrorKind::other,
          {"out of memory for a tensor of ", wanted, " bytes; the limit is ", limit, " in all"});
}

void Block::release_large(void* memory, size_t bytes) noexcept { cache.release(memory, bytes); }

void set_memory_limit(size_t bytes) { cache.set_limit(std::min(bytes, size_t{1} << 46)); }

}  // namespace gradsan::detail
