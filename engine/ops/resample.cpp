#include "engine/ops/resample.hpp"

#include "engine/kernels/parallel.hpp"

namespace gradsan::detail {
namespace {

struct Table {
  const int64_t* indices;
  const double* weights;
  int64_t outputs, width;
};

// One block of [length, inner]. Taps of weight 0 fill short rows, and must not turn an infinity into NaN.
template <bool adjoint>
void accumulate(const Table& table, const double* in, double* out, int64_t inner) {
  for (int64_t o = 0, tap = 0; o < table.outputs; ++o) {
    for (const int64_t end = tap + table.width; tap < end; ++tap) {
      const double weight = table.weights[tap];
      if (weight == 0) continue;
      const double* from = in + (adjoint ? o : table.indices[tap]) * inner;
      double* to = out + (adjoint ? table.indices[tap] : o) * inner;
      for (int64_t j = 0; j < inner; ++j) to[j] += weight * from[j];
    }
  }
}

Tensor resample_forward(Args a) {
  const Tensor x = dense(floating(a[0].tensor()), DType::float64);
  const Tensor indices = dense(index_tensor(with_rank(a[2].tensor(), 2, "the index")));
  const Tensor weights = dense(with_sizes(a[3].tensor(), indices.sizes(), "the weights"), DType::float64);
  const Table table{elements<const int64_t>(indices), elements<const double>(weights), indices.size(0),
                    indices.size(1)};
  const int64_t dim = wrap_dim(a[1].integer(), x.dim()), inputs = a[4].integer();
  const bool adjoint = a[5].flag();
  require(x.size(dim) == (adjoint ? table.outputs : inputs), "dimension ", dim, " of ", x.sizes(),
          " must have size ", adjoint ? table.outputs : inputs);
  for (const int64_t i : IntList(table.indices, indices.numel()))
    require(i >= 0 && i < inputs, "tap ", i, " is out of range");
  const Tensor result = zeroed(resized(x.sizes(), dim, adjoint ? inputs : table.outputs), DType::float64);
  if (x.numel() > 0 && result.numel() > 0) {
    const AroundDim from(x.sizes(), dim);
    const int64_t in_block = from.length * from.inner, out_block = result.size(dim) * from.inner;
    const double* in = elements<const double>(x);
    double* out = elements<double>(result);
    const auto loop = adjoint ? accumulate<true> : accumulate<false>;
    parallel_for(from.outer, in_block + out_block, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) loop(table, in + i * in_block, out + i * out_block, from.inner);
    });
  }
  return dense(result, a[0].tensor().dtype());
}

Tensor resample_gradient(const Backward& s, const Tensor& grad, size_t arg);

const Op resample_op({
    .schema =
        "gradsan::resample(Tensor self, int dim, Tensor index, Tensor weights, int inputs, bool adjoint)",
    .forward = resample_forward,
    .saves = "index, weights",
    .derivative = resample_gradient,
    .samples = "f(2,3,2) 1 i3(4,2) c(4,2) 3 False; f(2,4) -1 i3(4,2) c(4,2) 3 True",
});

Tensor resample_gradient(const Backward& s, const Tensor& grad, size_t arg) {
  require(arg == 0, "the weights have no gradient");
  return resample_op({grad, s[1], s.input(2), s.input(3), s[4], !s[5].flag()});
}

}  // namespace

Taps::Taps(int64_t inputs, int64_t outputs, int64_t width)
    : inputs_(inputs),
      width_(width),
      index_table_(zeroed({outputs, width}, DType::int64)),
      weight_table_(zeroed({outputs, width}, DType::float64)),
      indices_(elements<int64_t>(index_table_)),
      weights_(elements<double>(weight_table_)) {}

Tensor Taps::apply(const Tensor& x, int64_t dim) const {
  return resample_op({x, dim, index_table_, weight_table_, inputs_, false});
}

Tensor Taps::apply_adjoint(const Tensor& grad, int64_t dim) const {
  return resample_op({grad, dim, index_table_, weight_table_, inputs_, true});
}

Tensor resampled(Tensor x, const Resampling& axes) {
  for (int64_t d = 0; d < std::ssize(axes); ++d) x = axes[d].apply(x, d - std::ssize(axes));
  return x;
}

Tensor resampled_adjoint(Tensor grad, const Resampling& axes) {
  for (int64_t d = std::ssize(axes) - 1; d >= 0; --d)
    grad = axes[d].apply_adjoint(grad, d - std::ssize(axes));
  return grad;
}

}  // namespace gradsan::detail
