// Factorizations of batches of small square matrices. All results are float64 or int64, and contiguous.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan::detail {

/// As from LAPACK: `pivots` count from 1, and `info` is the number of the first step that failed, or 0.
struct Factors {
  Tensor matrix, pivots, info;
};

/// Both triangles in one matrix, by partial pivoting.
Factors lu_factors(const Tensor& matrices);
/// The lower triangle, with no pivots. Reads only the lower triangle.
Factors cholesky_factors(const Tensor& matrices);

/// Solves `triangle x = right_side`, with broadcast batches. Reads only the named triangle.
Tensor substitute(const Tensor& triangle, const Tensor& right_side, bool upper, bool unit_diagonal);
Tensor lu_solve(const Factors& factors, const Tensor& right_side);

}  // namespace gradsan::detail
