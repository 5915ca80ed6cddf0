// The engine's thread pool.
#pragma once

#include <cstdint>

namespace gradsan::detail {

using RangeTask = void (*)(const void* context, std::int64_t begin, std::int64_t end);
void run_in_parallel(std::int64_t count, std::int64_t cost, RangeTask task, const void* context);

/// Calls `body(begin, end)` on ranges that cover [0, count), on several threads if that pays. `cost` is
/// roughly the number of elements that one item touches. A nested call runs on its caller's thread, and the
/// first exception is thrown again here.
template <class Body>
void parallel_for(std::int64_t count, std::int64_t cost, const Body& body) {
  const RangeTask task = [](const void* context, std::int64_t begin, std::int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  run_in_parallel(count, cost, task, &body);
}

}  // namespace gradsan::detail

/// Compiles a hot loop for AVX2 as well; the loader picks the version that the processor runs.
#if defined(__x86_64__) && defined(__gnu_linux__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define GRADSAN_VECTORIZED [[gnu::target_clones("avx2", "default")]]
#else
#define GRADSAN_VECTORIZED
#endif
