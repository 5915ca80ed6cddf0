// The geometry of windows that slide over an image, for convolution and pooling.
#pragma once

#include "engine/core/value.hpp"

namespace gradsan::detail {

/// One value for each of `axes`, from a list of that length or of one. Every value must be at least `least`
/// and fit in 31 bits, so that the product of two cannot overflow.
Shape per_axis(IntList values, size_t axes, int64_t least, const char* name);

/// The part of an axis that a window covers.
struct Span {
  int64_t begin, end;
};

/// Windows along one axis.
struct Sliding {
  int64_t kernel, stride, padding, dilation;

  int64_t reach() const { return (kernel - 1) * dilation + 1; }
  int64_t start(int64_t window) const { return window * stride - padding; }
  /// How many windows there are over `size` elements; throws if there is none.
  int64_t count(int64_t size, bool ceil_mode = false) const;
  /// A window without its padding. It may be empty.
  Span inside(int64_t window, int64_t size) const;
};

using Slidings = Small<Sliding, 3>;

Slidings slidings(size_t axes, IntList kernel, IntList stride, IntList padding, IntList dilation);
/// For pooling, where an empty `stride` means the kernel, and the padding is at most half a window.
Slidings pooling_slidings(size_t axes, IntList kernel, IntList stride, IntList padding, IntList dilation);

/// One of `count` windows that share `size` elements.
inline Span adaptive_span(int64_t window, int64_t count, int64_t size) {
  return {window * size / count, ((window + 1) * size + count - 1) / count};
}

/// The last `axes` of the sizes of an image, which also has channels and may have a batch.
Shape spatial_sizes(IntList sizes, size_t axes);

}  // namespace gradsan::detail
