#include "engine/ops/compose.hpp"

namespace gradsan::detail {

Tensor floating(const Tensor& x, const char* name) {
  require(is_floating(x.dtype()), name, " must be floating-point, but is ", x.dtype());
  return x;
}

Tensor index_tensor(const Tensor& x, const char* name) {
  require(x.dtype() == DType::int64, name, " must be int64, but is ", x.dtype());
  return x;
}

Tensor with_sizes(const Tensor& x, IntList sizes, const char* name) {
  require(x.defined(), name, " is missing");
  require(x.sizes() == sizes, name, " must have sizes ", sizes, ", but has ", x.sizes());
  return x;
}

Tensor with_rank(const Tensor& x, int64_t rank, const char* name) {
  require(x.defined(), name, " is missing");
  require(x.dim() == rank, name, " must be ", rank, "-d, but has sizes ", x.sizes());
  return x;
}

Tensor broadcast_to(const Tensor& x, IntList sizes) { return x.sizes() == sizes ? x : x.expand(sizes); }

Tensor at_least_1d(const Tensor& x) { return x.dim() == 0 ? x.unsqueeze(0) : x; }

Tensor fresh(const Tensor& x) { return x.is_contiguous() ? x.clone() : x.contiguous(); }

Tensor one_for_zero(const Tensor& x) { return masked_fill(x, x == 0, 1); }

Shape resized(IntList sizes, int64_t dim, int64_t size) {
  Shape result(sizes);
  if (result.empty()) return result;
  result[wrap_dim(dim, std::ssize(sizes))] = size;
  return result;
}

Shape with_tail(IntList sizes, size_t count, IntList tail) {
  require(count <= sizes.size(), "at least ", count, " dimensions are needed, but the sizes are ", sizes);
  Shape result(IntList(sizes.data(), sizes.size() - count));
  result.append(tail);
  return result;
}

IntList last_sizes(const Tensor& x, int64_t count) {
  require(count <= x.dim(), "at least ", count, " dimensions are needed, but the sizes are ", x.sizes());
  return {x.sizes().end() - count, static_cast<size_t>(count)};
}

Tensor along(const Tensor& vector, int64_t dim, int64_t rank) {
  return vector.reshape(resized(Shape(rank, 1), dim, vector.numel()));
}

bool wanted(const Value& output_mask, size_t i) {
  const IntList mask = output_mask.ints();
  require(i < mask.size(), "output_mask has only ", mask.size(), " entries");
  return mask[i] != 0;
}

Tensor selection_gradient(const Tensor& grad, int64_t dim, const Tensor& indices, IntList sizes) {
  if (sizes.empty()) return grad;
  dim = wrap_dim(dim, std::ssize(sizes));
  const bool kept = grad.dim() == std::ssize(sizes);
  return scatter_add(zeros(sizes, grad.dtype()), dim, kept ? indices : indices.unsqueeze(dim),
                     kept ? grad : grad.unsqueeze(dim));
}

ReducedDims::ReducedDims(IntList sizes, IntList dims)
    : sizes_(sizes), mask_(dim_mask(dims, std::ssize(sizes))) {
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (mask_ >> d & 1) count_ = checked_mul(count_, sizes[d]);
  }
}

Tensor ReducedDims::merged(const Tensor& x) const {
  Shape order;
  for (const bool reduced : {false, true}) {
    for (size_t d = 0; d < sizes_.size(); ++d) {
      if ((mask_ >> d & 1) == reduced) order.push_back(static_cast<int64_t>(d));
    }
  }
  return x.permute(order).reshape(with_tail(reduced_sizes(sizes_, mask_, false), 0, {count_}));
}

Tensor ReducedDims::shaped(const Tensor& result, bool keepdim) const {
  const Shape sizes = reduced_sizes(sizes_, mask_, keepdim);
  return result.sizes() == sizes ? result : result.reshape(sizes);
}

Rows::Rows(const Tensor& x, int64_t dim, DType dtype)
    : rank(x.dim()),
      dim(wrap_dim(dim, rank)),
      data(dense(at_least_1d(x).transpose(this->dim, -1), dtype)),
      length(data.sizes().back()),
      count(length == 0 ? 0 : data.numel() / length) {}

Tensor Rows::make(int64_t row_length, DType dtype) const {
  return uninitialized(resized(data.sizes(), -1, row_length), dtype);
}

Tensor Rows::restore(const Tensor& rows, DType dtype) const {
  if (rank == 0 && rows.numel() == 1) return dense_copy(rows.squeeze(0), dtype);
  return dim >= rank - 1 ? dense(rows, dtype) : dense_copy(rows.transpose(dim, -1), dtype);
}

}  // namespace gradsan::detail
