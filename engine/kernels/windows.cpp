#include "engine/kernels/windows.hpp"

#include "engine/core/errors.hpp"

namespace gradsan::detail {

Shape per_axis(IntList values, size_t axes, int64_t least, const char* name) {
  require(values.size() == axes || values.size() == 1, name, " must have 1 or ", axes, " entries, but is ",
          values);
  for (const int64_t value : values) {
    require(value >= least && value <= INT32_MAX, name, " must be at least ", least,
            " and below 2^31, but is ", values);
  }
  return values.size() == axes ? Shape(values) : Shape(axes, values[0]);
}

int64_t Sliding::count(int64_t size, bool ceil_mode) const {
  const int64_t room = size + 2 * padding - reach() + (ceil_mode ? stride - 1 : 0);
  require(room >= 0, "a window of ", reach(), " does not fit a size of ", size, " with padding ", padding);
  const int64_t last = room / stride;
  return ceil_mode && start(last) >= size ? last : last + 1;
}

Span Sliding::inside(int64_t window, int64_t size) const {
  int64_t begin = start(window);
  const int64_t end = std::min(begin + reach(), size);
  if (begin < 0) begin += (dilation - 1 - begin) / dilation * dilation;
  return {begin, end};
}

Slidings slidings(size_t axes, IntList kernel, IntList stride, IntList padding, IntList dilation) {
  const Shape kernels = per_axis(kernel, axes, 1, "the kernel size"),
              strides = per_axis(stride, axes, 1, "the stride");
  const Shape paddings = per_axis(padding, axes, 0, "the padding"),
              dilations = per_axis(dilation, axes, 1, "the dilation");
  Slidings result;
  for (size_t i = 0; i < axes; ++i) result.push_back({kernels[i], strides[i], paddings[i], dilations[i]});
  return result;
}

Slidings pooling_slidings(size_t axes, IntList kernel, IntList stride, IntList padding, IntList dilation) {
  Slidings result = slidings(axes, kernel, stride.empty() ? kernel : stride, padding, dilation);
  for (const Sliding& axis : result) {
    require(axis.padding <= axis.reach() / 2, "the padding ", padding, " is more than half of the kernel ",
            kernel);
  }
  return result;
}

Shape spatial_sizes(IntList sizes, size_t axes) {
  require(sizes.size() == axes + 1 || sizes.size() == axes + 2, "the input must be ", axes + 1, "-d or ",
          axes + 2, "-d, but has sizes ", sizes);
  return per_axis(IntList(sizes.end() - axes, axes), axes, 1, "the size of the image");
}

}  // namespace gradsan::detail
