// Convolution as matrix products over patches of the image.
#pragma once

#include "engine/kernels/windows.hpp"

namespace gradsan::detail {

/// A convolution links three tensors, and each follows from the other two in a bilinear way:
///
///     image    [batch, channels, ...]           by the transposed convolution of the features;
///     weight   [filters, channels / groups, ...] as the gradient of the weight;
///     features [batch, filters, ...]            by the convolution of the image.
enum class ConvolutionPart : std::uint8_t { image, weight, features };

struct ConvolutionOperands {
  Tensor image, weight, features;
};

/// Adds to the operand `target` what the other two give. All are contiguous float64. Throws unless their
/// batches and channels fit; the spatial sizes are free, since an image is 0 beyond its edges.
void convolve(ConvolutionPart target, const ConvolutionOperands& operands, IntList stride, IntList padding,
              IntList dilation, int64_t groups);

}  // namespace gradsan::detail
