// Views of any layout on a storage. These also carry the gradients of views that were written in place.
#include "engine/dispatch/op.hpp"
#include "engine/kernels/walk.hpp"

namespace gradsan {
using namespace detail;
namespace {

using S = const Backward&;
using G = const Tensor&;

/// Zeroed scratch memory that stands for the part of a storage that two layouts span.
class StorageImage {
 public:
  StorageImage(const Geometry& a, const Geometry& b, DType dtype) {
    int64_t end = 0;
    for (const Geometry* layout : {&a, &b}) {
      require(layout->sizes.size() == layout->strides.size() && layout->offset >= 0, "sizes ", layout->sizes,
              ", strides ", layout->strides, " and offset ", layout->offset, " are no layout");
      if (count_elements(layout->sizes) == 0) continue;
      begin_ = std::min(begin_, layout->offset);
      end = std::max(end, end_of(layout->sizes, layout->strides, layout->offset));
    }
    memory_ = zeroed({end > begin_ ? end - begin_ : 0}, dtype);
  }

  Tensor at(const Geometry& layout) const {
    return alias_of(memory_, layout.sizes, layout.strides,
                    layout.offset > begin_ ? layout.offset - begin_ : 0);
  }

  /// Keeps no more memory alive than the result needs.
  Tensor read(const Geometry& layout) const {
    const Tensor part = at(layout);
    return part.numel() == memory_.numel() ? part : dense_copy(part, part.dtype());
  }

 private:
  int64_t begin_ = std::numeric_limits<int64_t>::max();
  Tensor memory_;
};

Geometry layout_of(const Tensor& x) { return {x.sizes(), x.strides(), x.storage_offset()}; }

/// From the arguments size, stride and storage_offset.
Geometry layout_from(const Value& sizes, const Value& strides, const Value& offset,
                     int64_t default_offset = 0) {
  return {sizes.ints(), strides.ints(), offset.integer_or(default_offset)};
}

Tensor restride(const Tensor& x, const Geometry& from, const Geometry& to);
Tensor clear_region(const Tensor& x, const Geometry& own, const Geometry& region);

// Adds the elements to their addresses under one layout, and reads them under another. Its adjoint is the
// same with the layouts exchanged.
const Op restride_op({
    .schema = "gradsan::restride(Tensor self, int[] own_stride, int own_offset, int[] size, int[] stride, "
              "int offset)",
    .forward =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const Geometry from = layout_from(x.sizes(), a[1], a[2]), to = layout_from(a[3], a[4], a[5]);
          const StorageImage image(from, to, x.dtype());
          const Tensor place = image.at(from);
          may_overlap_itself(from.sizes, from.strides) ? accumulate_elements(place, x)
                                                       : copy_elements(place, x);
          return image.read(to);
        },
    .derivative =
        [](S s, G g, size_t) {
          return restride(g, layout_from(s[3], s[4], s[5]), layout_from(s.sizes(0), s[1], s[2]));
        },
    .samples = "f(2,3) [1,1] 1 [2,2] [2,1] 0",
});

// Zeroes the elements whose addresses lie in a region. It is its own adjoint.
const Op clear_region_op({
    .schema = "gradsan::clear_region(Tensor self, int[] own_stride, int own_offset, int[] size, int[] "
              "stride, int offset)",
    .forward =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const Geometry own = layout_from(x.sizes(), a[1], a[2]), region = layout_from(a[3], a[4], a[5]);
          const bool overlaps =
              a[1].ints().size() == own.sizes.size() && may_overlap_itself(own.sizes, own.strides);
          const StorageImage image(own, region, overlaps ? DType::boolean : x.dtype());
          if (!overlaps) copy_elements(image.at(own), x);
          copy_elements(image.at(region), as_tensor(overlaps));
          return overlaps ? masked_fill(x, image.at(own), 0) : image.read(own);
        },
    .derivative =
        [](S s, G g, size_t) {
          return clear_region(g, layout_from(s.sizes(0), s[1], s[2]), layout_from(s[3], s[4], s[5]));
        },
    .samples = "f(2,3) [3,1] 0 [2] [2] 1; f(2,3) [0,1] 0 [1] [1] 1",
});

Tensor restride(const Tensor& x, const Geometry& from, const Geometry& to) {
  return restride_op({x, from.strides, from.offset, to.sizes, to.strides, to.offset});
}

Tensor clear_region(const Tensor& x, const Geometry& own, const Geometry& region) {
  return clear_region_op({x, own.strides, own.offset, region.sizes, region.strides, region.offset});
}

/// Elements of the input that share an address are one variable, and share its gradient equally.
Tensor as_strided_derivative(S s, G g, size_t) {
  const Geometry input = s.layout(0);
  Tensor sums = restride(g, layout_from(s[1], s[2], s[3], input.offset), input);
  if (!may_overlap_itself(input.sizes, input.strides)) return sums;
  return sums / restride(ones(input.sizes, g.dtype()), input, input);
}

const Op as_strided_op({
    .schema = "as_strided(Tensor self, int[] size, int[] stride, int? storage_offset=None)",
    .forward =
        [](Args a) {
          return alias_of(a[0].tensor(), a[1].ints(), a[2].ints(),
                          a[3].integer_or(a[0].tensor().storage_offset()));
        },
    .saves = "layout",
    .derivative = as_strided_derivative,
    .batching =
        [](BatchedCall& call) {
          const Tensor& whole = call.args[0].tensor();
          Shape sizes(call.args[1].ints()), strides(call.args[2].ints());
          sizes.insert(0, call.batch);
          strides.insert(0, whole.strides()[0]);
          return std::vector{call.op({whole, sizes, strides, call.args[3]})};
        },
    .aliasing = Aliasing::view,
    .samples = "f(6) [2,2] [1,2]; f(6) [3,2] [1,1]",
});

const Op as_strided_scatter_op({
    .schema =
        "as_strided_scatter(Tensor self, Tensor src, int[] size, int[] stride, int? storage_offset=None)",
    .forward =
        [](Args a) {
          const Geometry own = layout_of(a[0].tensor()), region = layout_from(a[2], a[3], a[4], own.offset);
          require(a[1].tensor().sizes() == IntList(region.sizes), "the source ", a[1], " does not fit sizes ",
                  a[2]);
          alias_of(a[0].tensor(), region.sizes, region.strides, region.offset);  // Checks the bounds.
          const StorageImage image(own, region, a[0].tensor().dtype());
          copy_elements(image.at(own), a[0].tensor());
          copy_elements(image.at(region), a[1].tensor());
          return image.read(own);
        },
    .saves = "layout",
    .derivative =
        [](S s, G g, size_t arg) {
          const Geometry own = s.layout(0), region = layout_from(s[2], s[3], s[4], own.offset);
          return arg == 0 ? clear_region(g, own, region) : restride(g, own, region);
        },
    .samples = "f(6) f(2,2) [2,2] [1,3]",
});

// The elements that `resize_` would show for a contiguous tensor that fills its storage.
const Op resize_op({
    .schema = "resize(Tensor self, int[] size, ...)",
    .composite =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const IntList sizes = a[1].ints();
          count_elements(sizes);
          return restride(x, {x.sizes(), contiguous_strides(x.sizes())}, {sizes, contiguous_strides(sizes)});
        },
    .samples = "f(2,3) [2,2]; f(2) [3]",
});

}  // namespace

Tensor Tensor::as_strided(IntList sizes, IntList strides, std::optional<int64_t> offset,
                          CallSite where) const {
  return as_strided_op({*this, sizes, strides, offset}, where);
}

Tensor as_strided_scatter(const Tensor& x, const Tensor& source, IntList sizes, IntList strides,
                          std::optional<int64_t> offset, CallSite where) {
  return as_strided_scatter_op({x, source, sizes, strides, offset}, where);
}

}  // namespace gradsan
