// Sizes, strides and dimension numbers. Everything here throws Error on values out of range.
#pragma once

#include "engine/core/small.hpp"

namespace gradsan::detail {

using std::int64_t;
using std::size_t;

constexpr int64_t max_rank = 64;

using Shape = Small<int64_t, 5>;

/// Where a tensor's elements lie in its storage, counted in elements.
struct Geometry {
  Shape sizes, strides;
  int64_t offset = 0;
};

int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);

/// `dim` counted from the front. A 0-d tensor accepts 0 and -1, and gives 0.
int64_t wrap_dim(int64_t dim, int64_t rank);
/// Bit `d` is set for each dimension named. An empty list names all.
std::uint64_t dim_mask(IntList dims, int64_t rank);
/// `sizes` with the dimensions in `mask` set to 1, or removed.
Shape reduced_sizes(IntList sizes, std::uint64_t mask, bool keepdim);

int64_t count_elements(IntList sizes);
Shape contiguous_strides(IntList sizes);
Shape broadcast_sizes(IntList a, IntList b);
/// One past the last element that the layout touches; 0 if it is empty.
int64_t end_of(IntList sizes, IntList strides, int64_t offset);
/// The elements fill a block without gaps, in some order of the dimensions.
bool is_dense(IntList sizes, IntList strides);
/// False only if no two elements share an address.
bool may_overlap_itself(IntList sizes, IntList strides);

/// A contiguous tensor seen as three dimensions: those before `dim`, `dim`, and those after it.
struct AroundDim {
  AroundDim(IntList sizes, int64_t dim);
  int64_t outer = 1, length = 1, inner = 1;
};

}  // namespace gradsan::detail
