// Special functions and linear algebra.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan {

Tensor lgamma(const Tensor& x, CallSite where = {});
Tensor digamma(const Tensor& x, CallSite where = {});
Tensor polygamma(std::int64_t order, const Tensor& x, CallSite where = {});
Tensor erfinv(const Tensor& x, CallSite where = {});
Tensor logit(const Tensor& x, std::optional<double> eps = {}, CallSite where = {});
Tensor nan_to_num(const Tensor& x, double nan = 0, std::optional<double> posinf = {},
                  std::optional<double> neginf = {}, CallSite where = {});
Tensor logaddexp(const Tensor& a, const Tensor& b, CallSite where = {});
Tensor hypot(const Tensor& a, const Tensor& b, CallSite where = {});
/// `a * log(b)`, and 0 where `a` is.
Tensor xlogy(Operand a, Operand b);

Tensor trace(const Tensor& matrix, CallSite where = {});
Tensor cross(const Tensor& a, const Tensor& b, std::int64_t dim = -1, CallSite where = {});
/// Matrix products in groups. `ends` cuts a 2-d operand into the groups; two 3-d operands need none.
Tensor grouped_mm(const Tensor& a, const Tensor& b, const Tensor& ends = {}, CallSite where = {});

// Square matrices, or batches of them. The first three throw on a matrix that has no answer.
/// Of the symmetric part of `matrix`.
Tensor cholesky(const Tensor& matrix, bool upper = false, CallSite where = {});
Tensor inverse(const Tensor& matrix, CallSite where = {});
Tensor solve(const Tensor& matrix, const Tensor& right_side, CallSite where = {});
Tensor solve_triangular(const Tensor& matrix, const Tensor& right_side, bool upper, CallSite where = {});
Tensor det(const Tensor& matrix, CallSite where = {});
/// The sign of the determinant, and the logarithm of its absolute value.
std::pair<Tensor, Tensor> slogdet(const Tensor& matrix, CallSite where = {});

}  // namespace gradsan
