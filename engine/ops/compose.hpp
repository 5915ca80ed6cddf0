// What the ops that are written in terms of other ops share.
#pragma once

#include <cmath>
#include <limits>

#include "engine/dispatch/op.hpp"
#include "gradsan/autograd.hpp"
#include "gradsan/rearrange.hpp"
#include "gradsan/reductions.hpp"

namespace gradsan::detail {

using Tensors = std::vector<Tensor>;

constexpr double infinity = std::numeric_limits<double>::infinity();

/// The type that a kernel computes in: int64 or float64.
inline DType wide_type(DType dtype) { return is_floating(dtype) ? DType::float64 : DType::int64; }

/// Each returns its argument, and throws unless that is as named.
Tensor floating(const Tensor& x, const char* name = "the input");
Tensor index_tensor(const Tensor& x, const char* name = "the index");
Tensor with_sizes(const Tensor& x, IntList sizes, const char* name);
Tensor with_rank(const Tensor& x, int64_t rank, const char* name);

/// `x` broadcast to `sizes`, in which -1 has no special meaning.
Tensor broadcast_to(const Tensor& x, IntList sizes);
Tensor at_least_1d(const Tensor& x);
/// A contiguous copy, for a composite whose result must not be a view of its input.
Tensor fresh(const Tensor& x);
/// `x` with 1 in place of 0: a safe divisor where the quotient is masked or not needed.
Tensor one_for_zero(const Tensor& x);

/// `sizes` with `size` at `dim`.
Shape resized(IntList sizes, int64_t dim, int64_t size);
/// `sizes` with `tail` in place of its last `count` entries.
Shape with_tail(IntList sizes, size_t count, IntList tail);
IntList last_sizes(const Tensor& x, int64_t count);
/// A vector as a tensor of that rank which runs along `dim`.
Tensor along(const Tensor& vector, int64_t dim, int64_t rank);

inline Selection selection(const Tensors& results) { return {results[0], results[1]}; }
/// Entry `i` of a backward op's `output_mask`.
bool wanted(const Value& output_mask, size_t i);

/// The adjoint of `index_select`: `size` slices of zeros along `dim`, to which those of `x` are added.
Tensor index_spread(const Tensor& x, int64_t dim, const Tensor& index, int64_t size);
/// The gradient of a result that holds the elements at `indices` along `dim` of a tensor of `sizes`.
Tensor selection_gradient(const Tensor& grad, int64_t dim, const Tensor& indices, IntList sizes);

/// The dimensions that a reduction removes from a tensor of `sizes`.
class ReducedDims {
 public:
  ReducedDims(IntList sizes, IntList dims);

  /// How many elements go into each result.
  int64_t count() const { return count_; }
  /// The input with the reduced dimensions joined into its last one.
  Tensor merged(const Tensor& x) const;
  /// A result, or its gradient, in the shape that `keepdim` asks for.
  Tensor shaped(const Tensor& result, bool keepdim) const;

 private:
  Shape sizes_;
  std::uint64_t mask_;
  int64_t count_ = 1;
};

/// A tensor as contiguous rows along one dimension, for the forward of a primitive.
struct Rows {
  Rows(const Tensor& x, int64_t dim, DType dtype);

  /// As many rows, of another length.
  Tensor make(int64_t row_length, DType dtype) const;
  /// Rows back in the dimensions of `x`, contiguous.
  Tensor restore(const Tensor& rows, DType dtype) const;

  int64_t rank, dim;
  Tensor data;
  int64_t length;
  int64_t count;  ///< 0 if the rows are empty.
};

}  // namespace gradsan::detail
