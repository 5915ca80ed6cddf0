#include "engine/kernels/convolve.hpp"

#include "engine/core/errors.hpp"
#include "engine/kernels/gemm.hpp"
#include "engine/kernels/memory.hpp"
#include "engine/kernels/parallel.hpp"

namespace gradsan::detail {
namespace {

// Output positions in one matrix product: enough for its full speed, while the patches stay in the cache.
constexpr int64_t chunk_positions = 256;
constexpr int64_t outside = -1;

// The channels of a tensor as a matrix with one column for each position of a chunk, and `taps` rows for
// each channel. `offsets` says where in a channel each element of these rows lies.
struct Patches {
  double* data;
  int64_t channels;  // Of one group.
  int64_t channel_size, taps;
  Tensor offsets = uninitialized({taps, chunk_positions}, DType::int64);

  int64_t rows() const { return channels * taps; }

  template <class Visit>
  void for_each_row(int64_t group, int64_t width, double* matrix, const Visit& visit) const {
    const int64_t* table = elements<const int64_t>(offsets);
    parallel_for(channels, taps * width, [&](int64_t begin, int64_t end) {
      for (int64_t c = begin; c < end; ++c) {
        double* channel = data + (group * channels + c) * channel_size;
        for (int64_t tap = 0; tap < taps; ++tap)
          visit(channel, table + tap * chunk_positions, matrix + (c * taps + tap) * width);
      }
    });
  }

  void read(int64_t group, int64_t width, double* matrix) const {
    for_each_row(group, width, matrix, [width](const double* channel, const int64_t* at, double* row) {
      for (int64_t j = 0; j < width; ++j) row[j] = at[j] == outside ? 0 : channel[at[j]];
    });
  }

  void add(int64_t group, int64_t width, double* matrix) const {
    for_each_row(group, width, matrix, [width](double* channel, const int64_t* at, const double* row) {
      for (int64_t j = 0; j < width; ++j) {
        if (at[j] != outside) channel[at[j]] += row[j];
      }
    });
  }
};

IntList spatial(const Tensor& x) { return {x.sizes().data() + 2, x.sizes().size() - 2}; }

class Convolver {
 public:
  Convolver(ConvolutionPart target, const ConvolutionOperands& operands, Slidings axes, int64_t groups)
      : target_(target),
        axes_(std::move(axes)),
        groups_(groups),
        image_sizes_(spatial(operands.image)),
        feature_sizes_(spatial(operands.features)),
        weight_(elements<double>(operands.weight)),
        image_{elements<double>(operands.image), operands.image.size(1) / groups,
               count_elements(image_sizes_), count_elements(spatial(operands.weight))},
        features_{elements<double>(operands.features), operands.features.size(1) / groups,
                  count_elements(feature_sizes_), 1} {}

  // Chunks run in order, so sums do not depend on the number of threads.
  void run(int64_t batch) {
    const int64_t positions = batch * features_.channel_size;
    for (int64_t first = 0; first < positions; first += chunk_positions) {
      const int64_t width = std::min(chunk_positions, positions - first);
      for (int64_t column = 0; column < width; ++column) locate(first + column, column);
      const auto body = [&](int64_t begin, int64_t end) { multiply(begin, end, width); };
      groups_ == 1 ? body(0, 1) : parallel_for(groups_, image_.rows() * width, body);
    }
  }

 private:
  // Fills one column of both tables of offsets. Each axis, from the last, multiplies the taps so far.
  void locate(int64_t position, int64_t column) const {
    const int64_t sample = position / features_.channel_size;
    int64_t rest = position % features_.channel_size;
    elements<int64_t>(features_.offsets)[column] =
        sample * groups_ * features_.channels * features_.channel_size + rest;
    int64_t* at = elements<int64_t>(image_.offsets) + column;
    at[0] = sample * groups_ * image_.channels * image_.channel_size;
    for (int64_t d = std::ssize(axes_) - 1, taps = 1, step = 1; d >= 0; --d) {
      const int64_t start = axes_[d].start(rest % feature_sizes_[d]);
      for (int64_t k = axes_[d].kernel - 1; k >= 0; --k) {
        const int64_t x = start + k * axes_[d].dilation;
        for (int64_t tap = 0; tap < taps; ++tap) {
          const int64_t base = at[tap * chunk_positions];
          at[(k * taps + tap) * chunk_positions] =
              base == outside || x < 0 || x >= image_sizes_[d] ? outside : base + x * step;
        }
      }
      rest /= feature_sizes_[d];
      taps *= axes_[d].kernel;
      step *= image_sizes_[d];
    }
  }

  void multiply(int64_t first_group, int64_t end_group, int64_t width) const {
    const int64_t filters = features_.rows(), depth = image_.rows();
    const Tensor scratch = uninitialized({depth + filters, width}, DType::float64);
    double *patches = elements<double>(scratch), *responses = patches + depth * width;
    for (int64_t group = first_group; group < end_group; ++group) {
      double* weight = weight_ + group * filters * depth;
      if (target_ != ConvolutionPart::image) image_.read(group, width, patches);
      if (target_ != ConvolutionPart::features) features_.read(group, width, responses);
      switch (target_) {
        case ConvolutionPart::image:
          gemm<double>(depth, width, filters, {weight, depth, true}, {responses, width}, 0, patches, width);
          image_.add(group, width, patches);
          break;
        case ConvolutionPart::weight:
          gemm<double>(filters, depth, width, {responses, width}, {patches, width, true}, 1, weight, depth);
          break;
        case ConvolutionPart::features:
          gemm<double>(filters, width, depth, {weight, depth}, {patches, width}, 0, responses, width);
          features_.add(group, width, responses);
          break;
      }
    }
  }

  ConvolutionPart target_;
  Slidings axes_;
  int64_t groups_;
  Shape image_sizes_, feature_sizes_;
  double* weight_;
  Patches image_, features_;
};

}  // namespace

void convolve(ConvolutionPart target, const ConvolutionOperands& operands, IntList stride, IntList padding,
              IntList dilation, int64_t groups) {
  const auto& [image, weight, features] = operands;
  const bool fits = weight.dim() >= 3 && image.dim() == weight.dim() && features.dim() == weight.dim() &&
                    groups > 0 && image.size(0) == features.size(0) &&
                    image.size(1) == checked_mul(weight.size(1), groups) &&
                    features.size(1) == weight.size(0) && weight.size(0) % groups == 0;
  require(fits, "a weight of sizes ", weight.sizes(), " with groups=", groups, " cannot map sizes ",
          image.sizes(), " to ", features.sizes());
  const size_t axes = spatial(weight).size();
  Slidings windows = slidings(axes, spatial(weight), stride, padding, dilation);
  per_axis(spatial(features), axes, 0, "the size of the output");
  if (image.numel() == 0 || weight.numel() == 0 || features.numel() == 0) return;
  Convolver(target, operands, std::move(windows), groups).run(image.size(0));
}

}  // namespace gradsan::detail
