// Sums and means.
#include "engine/dispatch/op.hpp"
#include "engine/kernels/parallel.hpp"

namespace gradsan {
using namespace detail;
namespace {

using S = const Backward&;
using G = const Tensor&;

/// Long rows are summed in blocks of this length, which bounds the rounding error and does not depend on
/// the number of threads.
constexpr int64_t block_length = 4096;

template <class Sum, class T>
Sum sum_block(const T* values, int64_t count) {
  constexpr int lanes = 8;
  Sum partial[lanes] = {}, total = 0;
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
#pragma omp simd
    for (int lane = 0; lane < lanes; ++lane) partial[lane] += values[i + lane];
  }
  for (; i < count; ++i) total += values[i];
  for (const Sum part : partial) total += part;
  return total;
}

template <class Sum, class T>
Sum sum_row(const T* values, int64_t count) {
  if (count <= block_length) return sum_block<Sum>(values, count);
  std::vector<Sum> blocks((count - 1) / block_length + 1);
  parallel_for(blocks.size(), block_length, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      blocks[b] = sum_block<Sum>(values + b * block_length, std::min(block_length, count - b * block_length));
    }
  });
  return sum_block<Sum>(blocks.data(), blocks.size());
}

/// Sums the middle dimension of a contiguous [outer, length, inner].
template <class Sum, class T>
void sum_middle(const T* in, Sum* out, int64_t outer, int64_t length, int64_t inner) {
  constexpr int64_t strip = 256;
  const int64_t strips = (inner - 1) / strip + 1;
  parallel_for(outer * strips, length * std::min(inner, strip), [=](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      if (inner == 1) {
        out[task] = sum_row<Sum>(in + task * length, length);
        continue;
      }
      const int64_t row = task / strips, column = task % strips * strip,
                    width = std::min(strip, inner - column);
      Sum* sums = out + row * inner + column;
      std::fill_n(sums, width, 0);
      for (int64_t j = 0; j < length; ++j) {
        const T* values = in + (row * length + j) * inner + column;
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) sums[i] += values[i];
      }
    }
  });
}

/// Sums the neighbouring dimensions [first, last) of a contiguous tensor, and keeps them with size 1.
Tensor sum_neighbours(const Tensor& x, size_t first, size_t last) {
  Shape sizes(x.sizes());
  int64_t outer = 1, length = 1, inner = 1;
  for (size_t d = 0; d < sizes.size(); ++d) (d < first ? outer : d < last ? length : inner) *= sizes[d];
  std::fill(sizes.begin() + first, sizes.begin() + last, 1);
  Tensor result = uninitialized(sizes, is_floating(x.dtype()) ? DType::float64 : DType::int64);
  if (x.dtype() == DType::float64) {
    sum_middle(elements<double>(x), elements<double>(result), outer, length, inner);
  } else if (x.dtype() == DType::float32) {
    sum_middle(elements<float>(x), elements<double>(result), outer, length, inner);
  } else {
    sum_middle(elements<int64_t>(x), elements<int64_t>(result), outer, length, inner);
  }
  return result;
}

Tensor summed(const Tensor& x, IntList dims, bool keepdim, const Value& wanted) {
  const std::uint64_t mask = dim_mask(dims, x.dim());
  const DType dtype = wanted.dtype_or(is_floating(x.dtype()) ? x.dtype() : DType::int64);
  const Shape sizes = reduced_sizes(x.sizes(), mask, keepdim);
  if (x.numel() == 0) return zeroed(sizes, dtype);
  Tensor sums = dense(x, is_floating(dtype) ? dtype : DType::int64);
  const auto is_summed = [&](size_t d) { return (mask >> d & 1) != 0; };
  for (size_t last = x.dim(); last > 0; --last) {
    if (!is_summed(last - 1) || sums.sizes()[last - 1] == 1) continue;
    size_t first = last - 1;
    while (first > 0 && (is_summed(first - 1) || sums.sizes()[first - 1] == 1)) --first;
    sums = sum_neighbours(sums, first, last);
  }
  return dense(alias_of(sums, sizes, contiguous_strides(sizes), sums.storage_offset()), dtype);
}

double count_summed(IntList sizes, IntList dims) {
  const std::uint64_t mask = dim_mask(dims, sizes.size());
  double count = 1;
  for (size_t d = 0; d < sizes.size(); ++d) count *= (mask >> d & 1) != 0 ? static_cast<double>(sizes[d]) : 1;
  return count;
}

Tensor averaged(const Tensor& x, IntList dims, bool keepdim, const Value& wanted) {
  require(is_floating(wanted.dtype_or(x.dtype())), "expected a floating tensor, got ", x);
  return summed(x, dims, keepdim, wanted) / count_summed(x.sizes(), dims);
}

/// Gives each element the gradient of the sum that it went into.
Tensor spread(const Tensor& grad, IntList sizes, IntList dims) {
  if (grad.dim() == 0 || grad.dim() == static_cast<int64_t>(sizes.size())) return grad.expand(sizes);
  return grad.reshape(reduced_sizes(sizes, dim_mask(dims, sizes.size()), true)).expand(sizes);
}

/// The overloads for all dimensions have the dtype as their second argument, the others as their fourth.
std::vector<Tensor> batch_reduction(BatchedCall& call) {
  const bool has_dims = call.args.size() == 4;
  const int64_t rank = call.inner_rank(0);
  const std::uint64_t mask = dim_mask(has_dims ? call.args[1].ints() : IntList(), rank);
  Shape dims;
  for (int64_t d = 0; d < std::max<int64_t>(rank, 1); ++d) {
    if (rank == 0 || (mask >> d & 1) != 0) dims.push_back(d + 1);
  }
  const Tensor whole = rank == 0 ? call.args[0].tensor().unsqueeze(1) : call.args[0].tensor();
  const Op& by_dims = op_named(call.op.name() == "sum" ? "sum.dim_IntList" : "mean.dim");
  return {by_dims({whole, dims, has_dims && rank > 0 && call.args[2].flag(), call.args.back()})};
}

const Op sum_op({
    .schema = "sum(Tensor self, ScalarType? dtype=None)",
    .forward = [](Args a) { return summed(a[0].tensor(), {}, false, a[1]); },
    .derivative = [](S s, G g, size_t) { return g.expand(s.sizes(0)); },
    .batching = batch_reduction,
    .samples = "f(2,3); f(); b(3)",
});

const Op sum_dims_op({
    .schema = "sum.dim_IntList(Tensor self, int[]? dim, bool keepdim=False, ScalarType? dtype=None)",
    .forward = [](Args a) { return summed(a[0].tensor(), a[1].ints(), a[2].flag(), a[3]); },
    .derivative = [](S s, G g, size_t) { return spread(g, s.sizes(0), s[1].ints()); },
    .batching = batch_reduction,
    .samples = "f(2,3,2) [0,2]; f(2,3) [-1] True; f(2,3) None; f() [0]",
});

const Op mean_op({
    .schema = "mean(Tensor self, ScalarType? dtype=None)",
    .forward = [](Args a) { return averaged(a[0].tensor(), {}, false, a[1]); },
    .derivative = [](S s, G g, size_t) { return (g / count_summed(s.sizes(0), {})).expand(s.sizes(0)); },
    .batching = batch_reduction,
    .samples = "f(2,3); f()",
});

const Op mean_dims_op({
    .schema = "mean.dim(Tensor self, int[]? dim, bool keepdim=False, ScalarType? dtype=None)",
    .forward = [](Args a) { return averaged(a[0].tensor(), a[1].ints(), a[2].flag(), a[3]); },
    .derivative =
        [](S s, G g, size_t) {
          return spread(g / count_summed(s.sizes(0), s[1].ints()), s.sizes(0), s[1].ints());
        },
    .batching = batch_reduction,
    .samples = "f(2,3,2) [0,2]; f(2,3) [-1] True",
});

}  // namespace

Tensor sum(const Tensor& x, CallSite where) { return sum_op({x}, where); }
Tensor mean(const Tensor& x, CallSite where) { return mean_op({x}, where); }
Tensor sum(const Tensor& x, IntList dims, bool keepdim, CallSite where) {
  return sum_dims_op({x, dims, keepdim}, where);
}
Tensor mean(const Tensor& x, IntList dims, bool keepdim, CallSite where) {
  return mean_dims_op({x, dims, keepdim}, where);
}

Tensor sum_to_size(const Tensor& x, IntList sizes, CallSite where) {
  const Entry entry("sum_to_size", where);
  require(IntList(broadcast_sizes(sizes, x.sizes())) == x.sizes(), "sizes ", sizes, " do not broadcast to ",
          x);
  const int64_t leading = x.dim() - static_cast<int64_t>(sizes.size());
  Shape dims;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if (d < leading || sizes[d - leading] != x.sizes()[d]) dims.push_back(d);
  }
  if (dims.empty()) return x;
  if (static_cast<int64_t>(dims.size()) == leading) return sum(x, dims);
  return leading == 0 ? sum(x, dims, true) : sum(x, dims, true).view(sizes);
}

}  // namespace gradsan
