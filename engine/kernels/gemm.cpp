#include "engine/kernels/gemm.hpp"

#include <sys/mman.h>
#include <sys/resource.h>

#include <climits>
#include <new>

#include "engine/kernels/parallel.hpp"
#include "gradsan/ops.hpp"

// Declared here, because distributions keep OpenBLAS's cblas.h in different places.
extern "C" {
void cblas_dgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, double alpha,
                 const double* a, int a_stride, const double* b, int b_stride, double beta, double* c,
                 int c_stride);
void cblas_sgemm(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                 const float* a, int a_stride, const float* b, int b_stride, float beta, float* c,
                 int c_stride);
void openblas_set_num_threads(int count);
}

namespace gradsan::detail {
namespace {

using std::int64_t;

constexpr int row_major = 101, as_is = 111, transpose = 112;
constexpr double blas_from = 256;  // Multiplications; below this a call costs more than the product.
constexpr double threaded_from = 1 << 20;

template <class T>
MatrixRef<T> from(MatrixRef<T> matrix, int64_t row, int64_t column) {
  matrix.data += matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column;
  return matrix;
}

template <class T>
void plain_gemm(int64_t m, int64_t n, int64_t k, MatrixRef<T> a, MatrixRef<T> b, T beta, T* c,
                int64_t c_stride) {
  for (int64_t i = 0; i < m; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      T sum = beta == 0 ? 0 : beta * c[i * c_stride + j];
      for (int64_t l = 0; l < k; ++l) sum += *from(a, i, l).data * *from(b, l, j).data;
      c[i * c_stride + j] = sum;
    }
  }
}

template <class T>
void blas_gemm(int64_t m, int64_t n, int64_t k, MatrixRef<T> a, MatrixRef<T> b, T beta, T* c,
               int64_t c_stride) {
  // BLAS wants a stride of at least one row even where there is no second row.
  a.stride = std::max(a.stride, a.transposed ? m : k);
  b.stride = std::max(b.stride, b.transposed ? k : n);
  const auto call = [&](auto* function) {
    function(row_major, a.transposed ? transpose : as_is, b.transposed ? transpose : as_is, m, n, k, 1,
             a.data, a.stride, b.data, b.stride, beta, c, std::max(c_stride, n));
  };
  if constexpr (std::is_same_v<T, double>) {
    call(cblas_dgemm);
  } else {
    call(cblas_sgemm);
  }
}

// OpenBLAS maps a buffer for each caller, and retries forever if a cap on the address space refuses it.
void require_room_for_blas(int64_t callers) {
  static const bool capped = [] {
    rlimit limit{};
    return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  }();
  if (!capped) return;
  const std::size_t bytes = callers * (std::size_t{256} << 20);  // with a new thread's stack and heap
  void* const room = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) throw std::bad_alloc();
  munmap(room, bytes);
}

}  // namespace

template <class T>
void gemm(int64_t m, int64_t n, int64_t k, MatrixRef<T> a, MatrixRef<T> b, T beta, T* c, int64_t c_stride) {
  if (m == 0 || n == 0) return;
  const double work = static_cast<double>(m) * static_cast<double>(n) * static_cast<double>(k);
  if (work < blas_from || std::max({m, n, k, a.stride, b.stride, c_stride}) > INT_MAX) {
    return plain_gemm(m, n, k, a, b, beta, c, c_stride);
  }
  // Two pools would fight over the processors, so the engine's threads split the product.
  [[maybe_unused]] static const bool single_threaded = (openblas_set_num_threads(1), true);
  const int64_t length = std::max(m, n);
  const int64_t parts = work < threaded_from ? 1 : std::clamp<int64_t>(length / 16, 1, get_num_threads());
  require_room_for_blas(parts);
  parallel_for(parts, static_cast<int64_t>(threaded_from), [&](int64_t begin, int64_t end) {
    const int64_t first = length * begin / parts, count = length * end / parts - first;
    if (m >= n) {
      blas_gemm(count, n, k, from(a, first, 0), b, beta, c + first * c_stride, c_stride);
    } else {
      blas_gemm(m, count, k, a, from(b, 0, first), beta, c + first, c_stride);
    }
  });
}

template void gemm(int64_t, int64_t, int64_t, MatrixRef<float>, MatrixRef<float>, float, float*, int64_t);
template void gemm(int64_t, int64_t, int64_t, MatrixRef<double>, MatrixRef<double>, double, double*, int64_t);

}  // namespace gradsan::detail
