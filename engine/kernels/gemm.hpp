// Matrix products through OpenBLAS.
#pragma once

#include <cstdint>

namespace gradsan::detail {

/// A row-major matrix whose rows are `stride` apart, read as its transpose if `transposed`.
template <class T>
struct MatrixRef {
  const T* data;
  std::int64_t stride;
  bool transposed = false;
};

/// c[m, n] = a[m, k] b[k, n] + beta c, for float and double. With beta 0, c may be uninitialised.
/// Large products use the engine's threads, except inside `parallel_for`.
template <class T>
void gemm(std::int64_t m, std::int64_t n, std::int64_t k, MatrixRef<T> a, MatrixRef<T> b, T beta, T* c,
          std::int64_t c_stride);

}  // namespace gradsan::detail
