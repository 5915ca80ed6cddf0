#include "engine/kernels/factorize.hpp"

#include <cmath>

#include "engine/core/errors.hpp"
#include "engine/kernels/memory.hpp"

namespace gradsan::detail {
namespace {

IntList batch_of(const Tensor& x) { return {x.sizes().data(), x.sizes().size() - 2}; }

int64_t side_of(const Tensor& x) {
  require(x.dim() >= 2 && x.size(-1) == x.size(-2), "the matrix must be square, but has sizes ", x.sizes());
  return x.size(-1);
}

Tensor broadcast_copy(const Tensor& x, Shape batch, IntList tail, DType dtype) {
  batch.append(tail);
  return dense_copy(x.expand(batch), dtype);
}

void subtract_multiple(double* row, const double* other, double factor, int64_t count) {
#pragma omp simd
  for (int64_t j = 0; j < count; ++j) row[j] -= factor * other[j];
}

int64_t lu_in_place(double* a, int64_t n, int64_t* pivots) {
  int64_t info = 0;
  for (int64_t k = 0; k < n; ++k) {
    int64_t best = k;
    for (int64_t i = k + 1; i < n; ++i) best = std::abs(a[i * n + k]) > std::abs(a[best * n + k]) ? i : best;
    pivots[k] = best + 1;
    if (best != k) std::swap_ranges(a + k * n, a + (k + 1) * n, a + best * n);
    if (a[k * n + k] == 0) {
      if (info == 0) info = k + 1;
      continue;
    }
    for (int64_t i = k + 1; i < n; ++i) {
      a[i * n + k] /= a[k * n + k];
      subtract_multiple(a + i * n + k + 1, a + k * n + k + 1, a[i * n + k], n - k - 1);
    }
  }
  return info;
}

int64_t cholesky_in_place(double* a, int64_t n, int64_t*) {
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j <= i; ++j) {
      double rest = a[i * n + j];
      for (int64_t k = 0; k < j; ++k) rest -= a[i * n + k] * a[j * n + k];
      if (j == i && !(rest > 0)) return i + 1;
      a[i * n + j] = j == i ? std::sqrt(rest) : rest / a[j * n + j];
    }
    std::fill(a + i * n + i + 1, a + (i + 1) * n, 0.0);
  }
  return 0;
}

Factors factorize(const Tensor& matrices, int64_t (*in_place)(double*, int64_t, int64_t*)) {
  const int64_t n = side_of(matrices);
  const IntList rows(matrices.sizes().data(), matrices.sizes().size() - 1);
  Factors factors{dense_copy(matrices, DType::float64), zeroed(rows, DType::int64),
                  zeroed(batch_of(matrices), DType::int64)};
  for (int64_t i = 0; i * n * n < matrices.numel(); ++i) {
    elements<int64_t>(factors.info)[i] =
        in_place(elements<double>(factors.matrix) + i * n * n, n, elements<int64_t>(factors.pivots) + i * n);
  }
  return factors;
}

// A copy of the right side that has the batch of both operands.
Tensor unknowns(const Tensor& matrices, const Tensor& right_side) {
  const int64_t n = side_of(matrices);
  require(right_side.dim() >= 2 && right_side.size(-2) == n, "a right side of sizes ", right_side.sizes(),
          " does not fit a matrix of ", matrices.sizes());
  return broadcast_copy(right_side, broadcast_sizes(batch_of(matrices), batch_of(right_side)),
                        {n, right_side.size(-1)}, DType::float64);
}

}  // namespace

Factors lu_factors(const Tensor& matrices) { return factorize(matrices, lu_in_place); }
Factors cholesky_factors(const Tensor& matrices) { return factorize(matrices, cholesky_in_place); }

Tensor substitute(const Tensor& triangle, const Tensor& right_side, bool upper, bool unit_diagonal) {
  Tensor result = unknowns(triangle, right_side);
  const int64_t n = result.size(-2), width = result.size(-1);
  const Tensor matrices = broadcast_copy(triangle, batch_of(result), {n, n}, DType::float64);
  const double* a = elements<const double>(matrices);
  for (double *x = elements<double>(result), *end = x + result.numel(); x != end;
       x += n * width, a += n * n) {
    for (int64_t step = 0; step < n; ++step) {
      const int64_t i = upper ? n - 1 - step : step;
      for (int64_t k = upper ? i + 1 : 0; k < (upper ? n : i); ++k)
        subtract_multiple(x + i * width, x + k * width, a[i * n + k], width);
      for (int64_t j = 0; j < width && !unit_diagonal; ++j) x[i * width + j] /= a[i * n + i];
    }
  }
  return result;
}

Tensor lu_solve(const Factors& factors, const Tensor& right_side) {
  const Tensor swapped = unknowns(factors.matrix, right_side);
  const int64_t n = swapped.size(-2), width = swapped.size(-1);
  const Tensor pivots = broadcast_copy(factors.pivots, batch_of(swapped), {n}, DType::int64);
  const int64_t* pivot = elements<const int64_t>(pivots);
  for (double *x = elements<double>(swapped), *end = x + swapped.numel(); x != end; x += n * width) {
    for (int64_t i = 0; i < n; ++i, ++pivot) {
      if (*pivot - 1 != i) std::swap_ranges(x + i * width, x + (i + 1) * width, x + (*pivot - 1) * width);
    }
  }
  return substitute(factors.matrix, substitute(factors.matrix, swapped, false, true), true, false);
}

}  // namespace gradsan::detail
