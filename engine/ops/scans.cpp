// Running totals and products. Products are trees of multiplications, so zeros need no special case at any
// order of derivative.
#include "engine/kernels/parallel.hpp"
#include "engine/ops/compose.hpp"
#include "gradsan/math.hpp"

namespace gradsan {
using namespace detail;
namespace {

DType total_type(const Tensor& x, const Value& requested) {
  return requested.dtype_or(is_floating(x.dtype()) ? x.dtype() : DType::int64);
}

// `T` is unsigned for integers, which wrap around.
template <class T>
void add_up(void* data, AroundDim shape) {
  const int64_t block = shape.length * shape.inner;
  parallel_for(shape.outer, block, [&](int64_t begin, int64_t end) {
    for (T* x = static_cast<T*>(data) + begin * block; begin < end; ++begin, x += block) {
      for (int64_t i = shape.inner; i < block; ++i) x[i] += x[i - shape.inner];
    }
  });
}

const Op cumsum_op({
    .schema = "cumsum(Tensor self, int dim, ScalarType? dtype=None)",
    .forward =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const DType type = total_type(x, a[2]), wide = wide_type(type);
          const int64_t dim = wrap_dim(a[1].integer(), x.dim());
          const Tensor totals = dense_copy(x.to(type), wide);
          const auto loop = is_floating(wide) ? add_up<double> : add_up<std::uint64_t>;
          if (x.numel() > 1) loop(first_element(totals, wide), AroundDim(x.sizes(), dim));
          return dense(totals, type);
        },
    .derivative =
        [](const Backward& s, const Tensor& grad, size_t) {
          const int64_t dim = s[1].integer();
          return flip(cumsum(flip(grad, {dim}), dim), {dim});
        },
    .batching = batch_along_dims,
    .samples = "f(2,3) 1; f(3,2,2) 0; f() 0",
});

// After each round, an element covers twice as many of those before it.
Tensor scan(Tensor x, int64_t dim, Tensor (*combine)(const Tensor&, const Tensor&)) {
  const int64_t length = at_least_1d(x).size(dim);
  if (length <= 1 || x.numel() == 0) return x.clone();
  for (int64_t reach = 1; reach < length; reach = checked_mul(reach, 2)) {
    x = cat({x.narrow(dim, 0, reach),
             combine(x.narrow(dim, 0, length - reach), x.narrow(dim, reach, length - reach))},
            dim);
  }
  return x;
}

const Op cumprod_op({
    .schema = "cumprod(Tensor self, int dim, ScalarType? dtype=None)",
    .composite =
        [](Args a) {
          return scan(a[0].tensor().to(total_type(a[0].tensor(), a[2])), a[1].integer(),
                      [](const Tensor& left, const Tensor& right) { return left * right; });
        },
    .samples = "f(2,5) 1; f(3,2) 0; f() 0",
});

// Where both are -inf, `logaddexp` has a NaN gradient, which would reach sums that are finite.
Tensor log_add(const Tensor& left, const Tensor& right) {
  const Tensor nothing = (left == -infinity) & (right == -infinity);
  return masked_fill(logaddexp(masked_fill(left, nothing, 0), right), nothing, -infinity);
}

const Op logcumsumexp_op({
    .schema = "logcumsumexp(Tensor self, int dim)",
    .composite = [](Args a) { return scan(floating(a[0].tensor()), a[1].integer(), log_add); },
    .samples = "f(2,5) 1",
});

Tensor product(const Tensor& x, IntList dims, bool keepdim, const Value& dtype) {
  const ReducedDims reduced(x.sizes(), dims);
  Tensor factors = reduced.merged(x.to(total_type(x, dtype)));
  if (reduced.count() < 2) factors = constant_pad(factors, {0, 2 - reduced.count()}, 1);
  while (factors.size(-1) > 1) {
    if (factors.size(-1) % 2 == 1) factors = constant_pad(factors, {0, 1}, 1);
    const int64_t half = factors.size(-1) / 2;
    factors = factors.narrow(-1, 0, half) * factors.narrow(-1, half, half);
  }
  return reduced.shaped(factors, keepdim);
}

const Op prod_op({
    .schema = "prod(Tensor self, ScalarType? dtype=None)",
    .composite = [](Args a) { return product(a[0].tensor(), {}, false, a[1]); },
    .samples = "f(2,3); f()",
});

const Op prod_dim_op({
    .schema = "prod.dim_int(Tensor self, int dim, bool keepdim=False, ScalarType? dtype=None)",
    .composite = [](Args a) { return product(a[0].tensor(), {a[1].integer()}, a[2].flag(), a[3]); },
    .samples = "f(2,5) 1; f(3,2) 0 True",
});

}  // namespace

Tensor cumsum(const Tensor& x, int64_t dim, CallSite where) { return cumsum_op({x, dim}, where); }
Tensor cumprod(const Tensor& x, int64_t dim, CallSite where) { return cumprod_op({x, dim}, where); }
Tensor logcumsumexp(const Tensor& x, int64_t dim, CallSite where) { return logcumsumexp_op({x, dim}, where); }
Tensor prod(const Tensor& x, CallSite where) { return prod_op({x}, where); }
Tensor prod(const Tensor& x, int64_t dim, bool keepdim, CallSite where) {
  return prod_dim_op({x, dim, keepdim}, where);
}

}  // namespace gradsan
