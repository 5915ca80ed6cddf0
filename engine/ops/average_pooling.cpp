// Average pooling.
#include "engine/ops/resample.hpp"
#include "gradsan/nn.hpp"

namespace gradsan {
using namespace detail;
namespace {

void average(Taps& taps, int64_t output, Span span, int64_t divisor) {
  for (int64_t i = span.begin; i < span.end; ++i)
    taps.set(output, i - span.begin, i, 1 / static_cast<double>(divisor));
}

// Takes (self, kernel_size, stride, padding, ceil_mode, count_include_pad), and `divisor` for all axes
// together.
Resampling sliding_averages(Args a, size_t rank, const Value& divisor) {
  const Shape sizes = spatial_sizes(a[0].tensor().sizes(), rank);
  const Slidings windows = pooling_slidings(rank, a[1].ints(), a[2].ints(), a[3].ints(), {1});
  require(divisor.integer_or(1) != 0, "the divisor is 0");
  Resampling axes;
  for (size_t d = 0; d < rank; ++d) {
    const Sliding& axis = windows[d];
    const int64_t size = sizes[d], count = axis.count(size, a[4].flag());
    Taps& taps = axes.emplace_back(size, count, std::min(axis.kernel, size));
    for (int64_t i = 0; i < count; ++i) {
      const Span span = axis.inside(i, size);
      const int64_t counted =
          a[5].flag() ? std::min(axis.kernel, size + axis.padding - axis.start(i)) : span.end - span.begin;
      average(taps, i, span, divisor.is_none() ? counted : d == 0 ? divisor.integer() : 1);
    }
  }
  return axes;
}

Resampling adaptive_averages(const Tensor& x, IntList output_sizes, size_t rank) {
  const Shape sizes = spatial_sizes(x.sizes(), rank),
              counts = per_axis(output_sizes, rank, 0, "the output size");
  Resampling axes;
  for (size_t d = 0; d < rank; ++d) {
    Taps& taps = axes.emplace_back(sizes[d], counts[d], sizes[d] / std::max<int64_t>(counts[d], 1) + 2);
    for (int64_t i = 0; i < counts[d]; ++i) {
      const Span span = adaptive_span(i, counts[d], sizes[d]);
      average(taps, i, span, span.end - span.begin);
    }
  }
  return axes;
}

template <size_t rank>
Tensor sliding(Args a) {
  return resampled(a[0].tensor(), sliding_averages(a, rank, rank == 1 ? Value() : a[6]));
}

template <size_t rank>
Tensor sliding_backward(Args a) {
  return resampled_adjoint(a[0].tensor(), sliding_averages(a + 1, rank, a[7]));
}

template <size_t rank>
Tensor adaptive(Args a) {
  return resampled(a[0].tensor(), adaptive_averages(a[0].tensor(), a[1].ints(), rank));
}

template <size_t rank>
Tensor adaptive_backward(Args a) {
  return resampled_adjoint(a[0].tensor(),
                           adaptive_averages(a[1].tensor(), last_sizes(a[0].tensor(), rank), rank));
}

const Op sliding_ops[] = {
    OpDef{.schema = "avg_pool1d(Tensor self, int[] kernel_size, int[] stride=[], int[] padding=0, bool "
                    "ceil_mode=False, "
                    "bool count_include_pad=True)",
          .composite = sliding<1>,
          .samples = "f(2,6) [3] [2] [1] True"},
    OpDef{
        .schema = "avg_pool2d(Tensor self, int[] kernel_size, int[] stride=[], int[] padding=0, bool "
                  "ceil_mode=False, "
                  "bool count_include_pad=True, int? divisor_override=None)",
        .composite = sliding<2>,
        .samples = "f(1,2,4,4) [2]; f(1,4,3) [3,2] [2,1] [1] True False; f(1,2,3) [2] [1] [0] False True 3"},
    OpDef{.schema = "avg_pool3d(Tensor self, int[] kernel_size, int[] stride=[], int[] padding=0, bool "
                    "ceil_mode=False, "
                    "bool count_include_pad=True, int? divisor_override=None)",
          .composite = sliding<3>,
          .samples = "f(1,3,2,4) [2] [1,1,2] [1,0,0]"},
};

const Op adaptive_ops[] = {
    OpDef{.schema = "adaptive_avg_pool1d(Tensor self, int[] output_size)",
          .composite = adaptive<1>,
          .samples = "f(2,5) [3]"},
    OpDef{.schema = "_adaptive_avg_pool2d(Tensor self, int[] output_size)",
          .composite = adaptive<2>,
          .samples = "f(1,2,5,2) [3,3]"},
    OpDef{.schema = "_adaptive_avg_pool3d(Tensor self, int[] output_size)",
          .composite = adaptive<3>,
          .samples = "f(1,3,2,3) [2,1,2]"},
};

const Op backward_ops[] = {
    OpDef{.schema = "avg_pool2d_backward(Tensor grad_output, Tensor self, int[] kernel_size, int[] stride, "
                    "int[] padding, "
                    "bool ceil_mode, bool count_include_pad, int? divisor_override)",
          .composite = sliding_backward<2>,
          .samples = "f(1,2,2) f(1,3,3) [3] [2] [1] False False None"},
    OpDef{.schema = "avg_pool3d_backward(Tensor grad_output, Tensor self, int[] kernel_size, int[] stride, "
                    "int[] padding, "
                    "bool ceil_mode, bool count_include_pad, int? divisor_override)",
          .composite = sliding_backward<3>,
          .samples = "f(1,1,1,2) f(1,2,2,3) [2] [1] [0] False True None"},
    OpDef{.schema = "_adaptive_avg_pool2d_backward(Tensor grad_output, Tensor self)",
          .composite = adaptive_backward<2>,
          .samples = "f(1,2,3) f(1,5,2)"},
    OpDef{.schema = "_adaptive_avg_pool3d_backward(Tensor grad_output, Tensor self)",
          .composite = adaptive_backward<3>,
          .samples = "f(1,2,1,2) f(1,3,2,3)"},
};

const Op& for_axes(const Op (&ops)[3], size_t axes) {
  require(axes >= 1 && axes <= 3, "pooling takes 1 to 3 spatial dimensions, not ", axes);
  return ops[axes - 1];
}

}  // namespace

Tensor avg_pool(const Tensor& x, IntList kernel, const WindowOptions& options, CallSite where) {
  const Entry entry("avg_pool", where);
  for (const int64_t dilation : options.dilation) require(dilation == 1, "average pooling has no dilation");
  return for_axes(sliding_ops, kernel.size())(
      {x, kernel, options.stride, options.padding, options.ceil_mode, options.count_include_pad});
}

Tensor adaptive_avg_pool(const Tensor& x, IntList sizes, CallSite where) {
  const Entry entry("adaptive_avg_pool", where);
  return for_axes(adaptive_ops, sizes.size())({x, sizes});
}

}  // namespace gradsan
