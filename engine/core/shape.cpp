#include "engine/core/shape.hpp"

#include "engine/core/errors.hpp"

namespace gradsan::detail {
namespace {

/// The dimensions longer than 1, by increasing stride.
Shape dims_by_stride(IntList sizes, IntList strides) {
  Shape dims;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] < 2) continue;
    size_t place = dims.size();
    while (place > 0 && strides[dims[place - 1]] > strides[d]) --place;
    dims.insert(place, d);
  }
  return dims;
}

}  // namespace

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail("the size or offset ", a, " + ", b, " overflows");
  return sum;
}

int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail("the size or offset ", a, " * ", b, " overflows");
  return product;
}

int64_t wrap_dim(int64_t dim, int64_t rank) {
  const int64_t count = std::max<int64_t>(rank, 1);
  if (dim < -count || dim >= count) {
    fail("dimension out of range: ", dim, " is not from ", -count, " to ", count - 1);
  }
  return dim < 0 ? dim + count : dim;
}

std::uint64_t dim_mask(IntList dims, int64_t rank) {
  if (dims.empty()) return rank >= max_rank ? ~std::uint64_t{0} : (std::uint64_t{1} << rank) - 1;
  std::uint64_t mask = 0;
  for (const int64_t dim : dims) {
    const std::uint64_t bit = std::uint64_t{1} << wrap_dim(dim, std::min(rank, max_rank));
    require((mask & bit) == 0, "dimension ", dim, " appears twice in ", dims);
    mask |= bit;
  }
  return mask;
}

Shape reduced_sizes(IntList sizes, std::uint64_t mask, bool keepdim) {
  Shape result;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if ((mask >> d & 1) == 0) {
      result.push_back(sizes[d]);
    } else if (keepdim) {
      result.push_back(1);
    }
  }
  return result;
}

int64_t count_elements(IntList sizes) {
  require(sizes.size() <= max_rank, "a tensor has at most ", +max_rank, " dimensions, not ", sizes.size());
  // Zeros are left out of the product, so that no partial product of an empty tensor's sizes overflows.
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : sizes) {
    require(size >= 0, "sizes ", sizes, " are negative");
    empty = empty || size == 0;
    if (size != 0 && __builtin_mul_overflow(count, size, &count)) fail("sizes ", sizes, " overflow");
  }
  require(count <= int64_t{1} << 56, "sizes ", sizes, " overflow");
  return empty ? 0 : count;
}

Shape contiguous_strides(IntList sizes) {
  Shape strides(sizes.size());
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    strides[d] = stride;
    stride = checked_mul(stride, std::max<int64_t>(sizes[d], 1));
  }
  return strides;
}

Shape broadcast_sizes(IntList a, IntList b) {
  const IntList shorter = a.size() < b.size() ? a : b;
  Shape result(a.size() < b.size() ? b : a);
  int64_t* aligned = result.end() - shorter.size();
  for (size_t d = 0; d < shorter.size(); ++d) {
    if (aligned[d] == 1) aligned[d] = shorter[d];
    require(shorter[d] == aligned[d] || shorter[d] == 1, "sizes ", a, " and ", b, " do not broadcast");
  }
  return result;
}

int64_t end_of(IntList sizes, IntList strides, int64_t offset) {
  if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return 0;
  int64_t last = offset;
  for (size_t d = 0; d < sizes.size(); ++d) last = checked_add(last, checked_mul(sizes[d] - 1, strides[d]));
  return checked_add(last, 1);
}

bool is_dense(IntList sizes, IntList strides) {
  if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return true;
  int64_t expected = 1;
  for (const int64_t d : dims_by_stride(sizes, strides)) {
    if (strides[d] != expected) return false;
    expected *= sizes[d];
  }
  return true;
}

bool may_overlap_itself(IntList sizes, IntList strides) {
  if (std::find(sizes.begin(), sizes.end(), 0) != sizes.end()) return false;
  int64_t reach = 0;
  for (const int64_t d : dims_by_stride(sizes, strides)) {
    if (strides[d] <= reach) return true;
    reach = checked_add(reach, checked_mul(sizes[d] - 1, strides[d]));
  }
  return false;
}

AroundDim::AroundDim(IntList sizes, int64_t dim) {
  const size_t middle = wrap_dim(dim, sizes.size());
  for (size_t d = 0; d < sizes.size(); ++d) (d < middle ? outer : d == middle ? length : inner) *= sizes[d];
}

}  // namespace gradsan::detail
