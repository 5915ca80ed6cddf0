// Tensors as plain memory, for the forward of a primitive. Nothing here is tracked or recorded.
#pragma once

#include "engine/core/value.hpp"

namespace gradsan::detail {

/// Contiguous. Throws Error for negative sizes, overflow, or lack of memory.
Tensor uninitialized(IntList sizes, DType dtype);
Tensor zeroed(IntList sizes, DType dtype);
/// Like `uninitialized`, with the dimensions in the same order in memory as those of `model`.
Tensor uninitialized_like(const Tensor& model, DType dtype);
/// `x` itself if it is contiguous and of that type, else a copy that is.
Tensor dense(const Tensor& x, DType dtype);
inline Tensor dense(const Tensor& x) { return dense(x, x.dtype()); }
/// Always a contiguous copy.
Tensor dense_copy(const Tensor& x, DType dtype);
/// Another layout on the storage of `x`. Throws Error if it leaves the storage.
Tensor alias_of(const Tensor& x, IntList sizes, IntList strides, int64_t offset);
/// Broadcasts and converts `source` into `target`. The two must not overlap.
void copy_elements(const Tensor& target, const Tensor& source);

/// The first element. Throws Error unless `x` has that type.
void* first_element(const Tensor& x, DType dtype);
template <class T>
T* elements(const Tensor& x) {
  return static_cast<T*>(first_element(x, dtype_of<std::remove_const_t<T>>()));
}

/// PyTorch's type promotion: 0-d tensors, and then numbers, count only if they are of a higher kind.
/// Undefined tensors are skipped.
DType result_type(TensorList tensors);
inline DType floating_type(DType dtype) { return is_floating(dtype) ? dtype : DType::float64; }

/// A number as a 0-d tensor that takes part in type promotion as a number; a tensor as itself.
Tensor as_tensor(const Value& value);
/// Whether `as_tensor` made `x` from a number.
bool is_number(const Tensor& x);

/// Calls `body(T{})` with the element type of `dtype`. Each use compiles `body` four times.
template <class Body>
void with_element_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::boolean:
      return body(bool{});
    case DType::int64:
      return body(int64_t{});
    case DType::float32:
      return body(float{});
    case DType::float64:
      return body(double{});
  }
}

}  // namespace gradsan::detail
