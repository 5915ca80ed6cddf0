// Resizing images.
#include "engine/ops/cubic.hpp"
#include "engine/ops/resample.hpp"
#include "gradsan/nn.hpp"

namespace gradsan {
using namespace detail;
namespace {

enum class Mode : std::uint8_t { nearest, nearest_exact, linear, cubic, linear_antialias, cubic_antialias };

constexpr bool has_corners(Mode mode) { return mode >= Mode::linear; }

struct Axis {
  Axis(int64_t inputs, int64_t outputs, bool align_corners, double factor)
      : inputs(inputs), outputs(outputs), align_corners(align_corners) {
    const auto in = static_cast<double>(inputs), out = static_cast<double>(outputs);
    scale = align_corners ? (outputs > 1 ? (in - 1) / (out - 1) : 0) : factor > 0 ? 1 / factor : in / out;
    require(scale < 0x1p32, "the scale factor ", factor, " is too small");
  }

  double source(int64_t output) const {
    const auto position = static_cast<double>(output);
    return align_corners ? scale * position : scale * (position + 0.5) - 0.5;
  }
  // The position at or before `x` that is inside the input.
  int64_t nearest_inside(double x) const {
    return static_cast<int64_t>(std::clamp(x, 0.0, static_cast<double>(inputs - 1)));
  }

  int64_t inputs, outputs;
  bool align_corners;
  double scale;  // Inputs per output.
};

// PyTorch picks the neighbour in single precision.
Taps nearest_taps(const Axis& axis, float shift) {
  Taps taps(axis.inputs, axis.outputs, 1);
  for (int64_t i = 0; i < axis.outputs; ++i) {
    taps.set(i, 0, axis.nearest_inside((static_cast<float>(i) + shift) * static_cast<float>(axis.scale)), 1);
  }
  return taps;
}

Taps linear_taps(const Axis& axis) {
  Taps taps(axis.inputs, axis.outputs, 2);
  for (int64_t i = 0; i < axis.outputs; ++i) {
    const double x = axis.inputs == axis.outputs ? static_cast<double>(i) : axis.source(i);
    const int64_t left = axis.nearest_inside(x);
    const double fraction = std::clamp(x - static_cast<double>(left), 0.0, 1.0);
    taps.set(i, 0, left, 1 - fraction);
    taps.set(i, 1, std::min(left + 1, axis.inputs - 1), fraction);
  }
  return taps;
}

Taps cubic_taps(const Axis& axis) {
  Taps taps(axis.inputs, axis.outputs, 4);
  for (int64_t i = 0; i < axis.outputs; ++i) {
    const double x = axis.source(i), left = std::min(std::floor(x), static_cast<double>(axis.inputs - 1));
    for (int tap = 0; tap < 4; ++tap)
      taps.set(i, tap, axis.nearest_inside(left + tap - 1), cubic_weight(tap, std::min(x - left, 1.0)));
  }
  return taps;
}

double smoothing_weight(double distance, bool cubic) {
  if (!cubic) return std::max(1 - distance, 0.0);
  return distance < 1 ? cubic_near(distance, cubic_soft) : distance < 2 ? cubic_far(distance, cubic_soft) : 0;
}

// Shrinking widens the filter to all the inputs that an output stands for.
Taps antialiased_taps(const Axis& axis, bool cubic) {
  if (axis.inputs == axis.outputs) return linear_taps(axis);
  const double stretch = std::max(axis.scale, 1.0), support = (cubic ? 2 : 1) * stretch;
  Taps taps(axis.inputs, axis.outputs, std::min(static_cast<int64_t>(2 * support) + 3, axis.inputs));
  for (int64_t i = 0; i < axis.outputs; ++i) {
    const double center = axis.scale * (static_cast<double>(i) + 0.5);
    const int64_t first = axis.nearest_inside(center - support + 0.5),
                  last = axis.nearest_inside(center + support - 0.5);
    const auto weight = [&](int64_t j) {
      return smoothing_weight(std::abs(static_cast<double>(j) - center + 0.5) / stretch, cubic);
    };
    double total = 0;
    for (int64_t j = first; j <= last; ++j) total += weight(j);
    for (int64_t j = first; j <= last && total != 0; ++j) taps.set(i, j - first, j, weight(j) / total);
  }
  return taps;
}

Taps make_taps(Mode mode, const Axis& axis) {
  if (!has_corners(mode)) return nearest_taps(axis, mode == Mode::nearest ? 0 : 0.5F);
  if (mode == Mode::linear) return linear_taps(axis);
  return mode == Mode::cubic ? cubic_taps(axis) : antialiased_taps(axis, mode == Mode::cubic_antialias);
}

// `options` is `align_corners`, for the modes that have it, and then a scale factor for each axis.
Resampling resizing(Mode mode, size_t rank, IntList input_sizes, IntList output_sizes, Args options) {
  const Shape inputs = spatial_sizes(input_sizes, rank),
              outputs = per_axis(output_sizes, rank, 1, "the output size");
  const bool align_corners = has_corners(mode) && (options++)->flag();
  Resampling axes;
  for (size_t d = 0; d < rank; ++d)
    axes.push_back(make_taps(mode, {inputs[d], outputs[d], align_corners, options[d].real_or(0)}));
  return axes;
}

template <Mode mode, size_t rank>
Tensor resize(Args a) {
  return resampled(a[0].tensor(), resizing(mode, rank, a[0].tensor().sizes(), a[1].ints(), a + 2));
}

template <Mode mode, size_t rank>
Tensor resize_backward(Args a) {
  return resampled_adjoint(a[0].tensor(), resizing(mode, rank, a[2].ints(), a[1].ints(), a + 3));
}

// The overloads that take either output sizes or a list of factors.
template <Mode mode>
Tensor resize_by_either(Args a) {
  const Tensor& x = a[0].tensor();
  const Value& factors = a[has_corners(mode) ? 3 : 2];
  require(a[1].is_none() != factors.is_none(), "give either output_size or scale_factors");
  Small<Value, 4> options{x, Value()};
  if (has_corners(mode)) options.push_back(a[2]);
  Shape sizes(a[1].ints());
  for (size_t d = 0; d < 2; ++d) {
    if (factors.is_none()) {
      options.push_back(Value());
      continue;
    }
    require(factors.reals().size() == 2, "there must be two scale factors");
    const double size = factors.reals()[d] * static_cast<double>(spatial_sizes(x.sizes(), 2)[d]);
    require(size >= 1 && size < 0x1p31, "the scale factors give a size of ", size);
    sizes.push_back(static_cast<int64_t>(size));
    options.push_back(factors.reals()[d]);
  }
  options[1] = sizes;
  return resize<mode, 2>(options.data());
}

const Op nearest_ops[] = {
    OpDef{.schema = "upsample_nearest1d(Tensor self, int[] output_size, float? scales=None)",
          .composite = resize<Mode::nearest, 1>,
          .samples = "f(1,2,3) [7]"},
    OpDef{
        .schema =
            "upsample_nearest2d(Tensor self, int[] output_size, float? scales_h=None, float? scales_w=None)",
        .composite = resize<Mode::nearest, 2>,
        .samples = "f(1,2,2,3) [4,2]; f(1,1,2,3) [3,5] 1.7 1.7"},
    OpDef{.schema = "upsample_nearest3d(Tensor self, int[] output_size, float? scales_d=None, float? "
                    "scales_h=None, float? scales_w=None)",
          .composite = resize<Mode::nearest, 3>,
          .samples = "f(1,1,2,2,2) [3,1,4]"},
};

const Op linear_ops[] = {
    OpDef{
        .schema = "upsample_linear1d(Tensor self, int[] output_size, bool align_corners, float? scales=None)",
        .composite = resize<Mode::linear, 1>,
        .samples = "f(1,2,3) [7] False"},
    OpDef{.schema = "upsample_bilinear2d(Tensor self, int[] output_size, bool align_corners, float? "
                    "scales_h=None, float? scales_w=None)",
          .composite = resize<Mode::linear, 2>,
          .samples = "f(1,2,2,3) [4,2] True; f(1,1,2,3) [3,5] False 1.7 1.7"},
    OpDef{
        .schema =
            "upsample_trilinear3d(Tensor self, int[] output_size, bool align_corners, float? scales_d=None, "
            "float? scales_h=None, float? scales_w=None)",
        .composite = resize<Mode::linear, 3>,
        .samples = "f(1,1,2,2,2) [3,1,4] False"},
};

const Op bicubic_op({
    .schema = "upsample_bicubic2d(Tensor self, int[] output_size, bool align_corners, float? scales_h=None, "
              "float? scales_w=None)",
    .composite = resize<Mode::cubic, 2>,
    .samples = "f(1,1,3,4) [5,3] False",
});

const Op other_ops[] = {
    OpDef{.schema = "upsample_nearest2d.vec(Tensor input, int[]? output_size, float[]? scale_factors)",
          .composite = resize_by_either<Mode::nearest>,
          .samples = "f(1,1,2,3) [3,4] None; f(1,1,2,3) None [2.0,1.5]"},
    OpDef{.schema = "upsample_bilinear2d.vec(Tensor input, int[]? output_size, bool align_corners, float[]? "
                    "scale_factors)",
          .composite = resize_by_either<Mode::linear>,
          .samples = "f(1,1,2,3) [3,4] True None; f(1,1,2,3) None False [2.0,1.5]"},
    OpDef{.schema = "_upsample_nearest_exact1d(Tensor self, int[] output_size, float? scales=None)",
          .composite = resize<Mode::nearest_exact, 1>,
          .samples = "f(1,2,3) [7]"},
    OpDef{.schema = "_upsample_nearest_exact2d(Tensor self, int[] output_size, float? scales_h=None, float? "
                    "scales_w=None)",
          .composite = resize<Mode::nearest_exact, 2>,
          .samples = "f(1,1,2,3) [3,2]"},
    OpDef{.schema = "_upsample_nearest_exact3d(Tensor self, int[] output_size, float? scales_d=None, float? "
                    "scales_h=None, float? scales_w=None)",
          .composite = resize<Mode::nearest_exact, 3>,
          .samples = "f(1,1,2,2,3) [1,3,2]"},
    OpDef{.schema = "_upsample_bilinear2d_aa(Tensor self, int[] output_size, bool align_corners, float? "
                    "scales_h=None, float? scales_w=None)",
          .composite = resize<Mode::linear_antialias, 2>,
          .samples = "f(1,1,5,3) [2,4] False"},
    OpDef{.schema = "_upsample_bicubic2d_aa(Tensor self, int[] output_size, bool align_corners, float? "
                    "scales_h=None, float? scales_w=None)",
          .composite = resize<Mode::cubic_antialias, 2>,
          .samples = "f(1,1,5,3) [2,4] False"},
};

const Op backward_ops[] = {
    OpDef{.schema = "upsample_nearest1d_backward(Tensor grad_output, int[] output_size, int[] input_size, "
                    "float? scales=None)",
          .composite = resize_backward<Mode::nearest, 1>,
          .samples = "f(1,2,5) [5] [1,2,3]"},
    OpDef{.schema = "upsample_nearest2d_backward(Tensor grad_output, int[] output_size, int[] input_size, "
                    "float? scales_h=None, float? scales_w=None)",
          .composite = resize_backward<Mode::nearest, 2>,
          .samples = "f(1,1,3,4) [3,4] [1,1,2,2]"},
    OpDef{.schema = "upsample_linear1d_backward(Tensor grad_output, int[] output_size, int[] input_size, "
                    "bool align_corners, float? scales=None)",
          .composite = resize_backward<Mode::linear, 1>,
          .samples = "f(1,2,5) [5] [1,2,3] True"},
    OpDef{.schema = "upsample_bilinear2d_backward(Tensor grad_output, int[] output_size, int[] input_size, "
                    "bool align_corners, "
                    "float? scales_h=None, float? scales_w=None)",
          .composite = resize_backward<Mode::linear, 2>,
          .samples = "f(1,1,3,4) [3,4] [1,1,2,2] False"},
    OpDef{.schema = "upsample_nearest3d_backward(Tensor grad_output, int[] output_size, int[] input_size, "
                    "float? scales_d=None, float? scales_h=None, float? scales_w=None)",
          .composite = resize_backward<Mode::nearest, 3>,
          .samples = "f(1,1,3,1,4) [3,1,4] [1,1,2,2,2]"},
    OpDef{.schema = "upsample_trilinear3d_backward(Tensor grad_output, int[] output_size, int[] input_size, "
                    "bool align_corners, float? scales_d=None, float? scales_h=None, float? scales_w=None)",
          .composite = resize_backward<Mode::linear, 3>,
          .samples = "f(1,1,3,1,4) [3,1,4] [1,1,2,2,2] False"},
    OpDef{.schema = "_upsample_nearest_exact2d_backward(Tensor grad_output, int[] output_size, int[] "
                    "input_size, float? scales_h=None, float? scales_w=None)",
          .composite = resize_backward<Mode::nearest_exact, 2>,
          .samples = "f(1,1,3,4) [3,4] [1,1,2,2]"},
    OpDef{.schema = "_upsample_bilinear2d_aa_backward(Tensor grad_output, int[] output_size, int[] "
                    "input_size, bool align_corners, float? scales_h=None, float? scales_w=None)",
          .composite = resize_backward<Mode::linear_antialias, 2>,
          .samples = "f(1,1,2,4) [2,4] [1,1,5,3] False"},
    OpDef{.schema = "upsample_bicubic2d_backward(Tensor grad_output, int[] output_size, int[] input_size, "
                    "bool align_corners, "
                    "float? scales_h=None, float? scales_w=None)",
          .composite = resize_backward<Mode::cubic, 2>,
          .samples = "f(1,1,3,4) [3,4] [1,1,2,2] False"},
};

}  // namespace

Tensor interpolate(const Tensor& x, IntList sizes, Interpolation mode, bool align_corners, CallSite where) {
  const Entry entry("interpolate", where);
  const size_t axes = sizes.size();
  require(axes >= 1 && axes <= 3 && x.dim() == std::ssize(sizes) + 2, "sizes ", x.sizes(),
          " cannot be resized to ", sizes);
  if (mode == Interpolation::nearest) return nearest_ops[axes - 1]({x, sizes});
  if (mode == Interpolation::linear) return linear_ops[axes - 1]({x, sizes, align_corners});
  require(axes == 2, "cubic interpolation takes two spatial dimensions, not ", axes);
  return bicubic_op({x, sizes, align_corners});
}

}  // namespace gradsan
