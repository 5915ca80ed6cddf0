// Solvers and determinants.
#include "engine/kernels/factorize.hpp"
#include "engine/ops/compose.hpp"
#include "gradsan/math.hpp"

namespace gradsan {
using namespace detail;
namespace {

Tensor transposed(const Tensor& x) { return x.transpose(-2, -1); }
Tensor transposed_if(bool condition, const Tensor& x) { return condition ? transposed(x) : x; }

void check_info(const Value& check_errors, const Factors& factors, const char* problem) {
  require(!check_errors.flag() || !any(factors.info).item<bool>(), "the matrix is ", problem);
}

// The gradient of the matrix in a system whose right side has the gradient `right_grad`.
Tensor matrix_gradient(const Tensor& right_grad, const Tensor& solution, bool left) {
  return left ? -matmul(right_grad, transposed(solution)) : -matmul(transposed(solution), right_grad);
}

void triangular_backward(const Backward& s);

const Op triangular_op({
    .schema = "linalg_solve_triangular(Tensor self, Tensor B, bool upper, bool left=True, bool "
              "unitriangular=False)",
    .forward =
        [](Args a) {
          const bool right = !a[3].flag();
          const Tensor x = substitute(transposed_if(right, floating(a[0].tensor())),
                                      transposed_if(right, a[1].tensor()), a[2].flag() != right, a[4].flag());
          return dense(transposed_if(right, x), a[0].tensor().dtype());
        },
    .saves = "self, result",
    .backward = triangular_backward,
    .samples = "m(3,3) f(2,3,2) True; m(2,2,2) f(3,2) False False True",
});

void triangular_backward(const Backward& s) {
  const Tensor right_grad = triangular_op({transposed(s.input(0)), s.grad(), !s[2].flag(), s[3], s[4]});
  s.set(1, right_grad);
  if (!s.needs(0)) return;
  const Tensor whole = matrix_gradient(right_grad, s.result(), s[3].flag());
  const int64_t skipped = s[4].flag() ? 1 : 0;
  s.set(0, s[2].flag() ? triu(whole, skipped) : tril(whole, -skipped));
}

bool is_vector_for(const Tensor& matrix, IntList sizes) {
  return sizes.size() == 1 || sizes == with_tail(matrix.sizes(), 1, {});
}

Tensors solve_forward(Args a) {
  const Tensor &matrix = floating(a[0].tensor()), &b = a[1].tensor();
  const bool right = !a[2].flag(), vector = is_vector_for(matrix, b.sizes());
  require(!right || !vector, "a vector is solved only from the left");
  const Factors factors = lu_factors(transposed_if(right, matrix));
  check_info(a[3], factors, "singular");
  const Tensor x =
      transposed_if(right, lu_solve(factors, vector ? b.unsqueeze(-1) : transposed_if(right, b)));
  return {dense(vector ? x.squeeze(-1) : x, matrix.dtype()), dense(factors.matrix, matrix.dtype()),
          factors.pivots, factors.info};
}

void solve_backward(const Backward& s);

const Op solve_op({
    .schema = "_linalg_solve_ex(Tensor A, Tensor B, bool left=True, bool check_errors=False)",
    .forward = solve_forward,
    .saves = "A, result",
    .backward = solve_backward,
    .constant_results = 0b10,
    .samples = "m(3,3) f(2,3,2); m(2,2,2) f(2); m(2,2) f(3,2) False",
});

void solve_backward(const Backward& s) {
  const Tensor matrix = s.input(0);
  const bool vector = is_vector_for(matrix, s.sizes(1));
  const auto as_matrix = [&](const Tensor& x) { return vector ? x.unsqueeze(-1) : x; };
  const Tensor right_grad = solve_op({transposed(matrix), as_matrix(s.grad()), s[2]});
  if (s.needs(0)) s.set(0, matrix_gradient(right_grad, as_matrix(s.result()), s[2].flag()));
  s.set(1, vector ? right_grad.squeeze(-1) : right_grad);
}

const Op inverse_op({
    .schema = "linalg_inv_ex(Tensor A, bool check_errors=False)",
    .forward =
        [](Args a) {
          const Factors factors = lu_factors(floating(a[0].tensor()));
          check_info(a[1], factors, "singular");
          return Tensors{dense(lu_solve(factors, eye(a[0].tensor().size(-1))), a[0].tensor().dtype()),
                         factors.info};
        },
    .saves = "result",
    .derivative =
        [](const Backward& s, const Tensor& grad, size_t) {
          const Tensor inverse = transposed(s.result());
          return -matmul(inverse, matmul(grad, inverse));
        },
    .samples = "m(3,3); m(2,2,2)",
});

// The factors of the determinant: the diagonal, negated where rows were swapped.
Tensor signed_diagonal(const Factors& factors) {
  const Tensor diagonal = factors.matrix.diagonal(0, -2, -1);
  return where(factors.pivots == arange(diagonal.size(-1)) + 1, diagonal, -diagonal);
}

Tensor scaled_inverse(const Tensor& factor, const Tensor& matrix) {
  return factor.unsqueeze(-1).unsqueeze(-1) * transposed(inverse_op({matrix}));
}

const Op det_op({
    .schema = "_linalg_det(Tensor A)",
    .forward =
        [](Args a) {
          const DType type = floating(a[0].tensor()).dtype();
          const Factors factors = lu_factors(a[0].tensor());
          return Tensors{prod(signed_diagonal(factors), -1).to(type), factors.matrix.to(type),
                         factors.pivots};
        },
    .saves = "A, result",
    .derivative = [](const Backward& s, const Tensor& grad,
                     size_t) { return scaled_inverse(grad * s.result(), s.input(0)); },
    .constant_results = 0b10,
    .samples = "f(3,3); m(2,2,2)",
});

const Op slogdet_op({
    .schema = "_linalg_slogdet(Tensor A)",
    .forward =
        [](Args a) {
          const DType type = floating(a[0].tensor()).dtype();
          const Factors factors = lu_factors(a[0].tensor());
          const Tensor diagonal = signed_diagonal(factors);
          return Tensors{prod(sign(diagonal), -1).to(type), sum(log(abs(diagonal)), {-1}).to(type),
                         factors.matrix.to(type), factors.pivots};
        },
    .saves = "A",
    .backward = [](const Backward& s) { s.set(0, scaled_inverse(s.grad(1), s.input(0))); },
    .constant_results = 0b100,
    .samples = "f(3,3); m(2,2,2)",
});

// PyTorch's gradient is symmetric, which makes it that of a factor of the input's symmetric part.
const Op cholesky_op({
    .schema = "linalg_cholesky_ex(Tensor self, bool upper=False, bool check_errors=False)",
    .forward =
        [](Args a) {
          const Tensor& x = floating(a[0].tensor());
          require(x.size(-1) == x.size(-2), "the matrix must be square, but has sizes ", x.sizes());
          const Factors factors = cholesky_factors((x + transposed(x)) / 2);
          check_info(a[2], factors, "not positive definite");
          return Tensors{dense(transposed_if(a[1].flag(), factors.matrix), x.dtype()), factors.info};
        },
    .saves = "result",
    .derivative =
        [](const Backward& s, const Tensor& grad, size_t) {
          const Tensor lower = transposed_if(s[1].flag(), s.result());
          const Tensor half = tril(matmul(transposed(lower), transposed_if(s[1].flag(), grad))) / 2;
          const Tensor inner = triangular_op({transposed(lower), half + transposed(tril(half, -1)), true});
          return triangular_op({lower, inner, false, false});
        },
    .samples = "m(3,3); m(2,2,2) True",
});

}  // namespace

Tensor cholesky(const Tensor& matrix, bool upper, CallSite where) {
  return cholesky_op({matrix, upper, true}, where);
}
Tensor inverse(const Tensor& matrix, CallSite where) { return inverse_op({matrix, true}, where); }
Tensor solve(const Tensor& matrix, const Tensor& right_side, CallSite where) {
  return solve_op({matrix, right_side, true, true}, where);
}
Tensor solve_triangular(const Tensor& matrix, const Tensor& right_side, bool upper, CallSite where) {
  return triangular_op({matrix, right_side, upper}, where);
}
Tensor det(const Tensor& matrix, CallSite where) { return det_op({matrix}, where); }
std::pair<Tensor, Tensor> slogdet(const Tensor& matrix, CallSite where) {
  const Tensors results = slogdet_op.all({matrix}, where);
  return {results[0], results[1]};
}

}  // namespace gradsan
