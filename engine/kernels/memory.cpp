#include "engine/kernels/memory.hpp"

#include <cstring>

#include "engine/core/errors.hpp"
#include "engine/kernels/parallel.hpp"
#include "engine/kernels/promotion.hpp"
#include "engine/kernels/walk.hpp"

namespace gradsan::detail {

Tensor zeroed(IntList sizes, DType dtype) {
  Tensor result = uninitialized(sizes, dtype);
  std::byte* first = impl(result).first_byte();
  const int64_t size = element_size(dtype);
  parallel_for(result.numel(), 1, [=](int64_t begin, int64_t end) {
    std::memset(first + begin * size, 0, (end - begin) * size);
  });
  return result;
}

Tensor uninitialized_like(const Tensor& model, DType dtype) {
  if (model.is_contiguous()) return uninitialized(model.sizes(), dtype);
  return uninitialized_strided(model.sizes(), strides_like(model.sizes(), {&impl(model)}), dtype);
}

Tensor dense(const Tensor& x, DType dtype) {
  return x.dtype() == dtype && x.is_contiguous() ? x : dense_copy(x, dtype);
}

Tensor dense_copy(const Tensor& x, DType dtype) {
  Tensor result = uninitialized(x.sizes(), dtype);
  copy_elements(result, x);
  return result;
}

void copy_elements(const Tensor& target, const Tensor& source) {
  TensorImpl& to = impl(target);
  TensorImpl& from = impl(source);
  to.check_bounds();
  from.check_bounds();
  const Walk walk({&to, &from});
  const Convert convert = converter(to.dtype, from.dtype);
  const bool in_order = !to.contiguous && may_overlap_itself(to.sizes, to.strides);
  parallel_for(walk.count(), in_order ? 0 : 1, [&](int64_t begin, int64_t end) {
    walk.rows(begin, end, [&](std::byte* const* pointers, int64_t length) {
      convert(pointers[0], walk.step(0), pointers[1], walk.step(1), length);
    });
  });
}

void* first_element(const Tensor& x, DType dtype) {
  TensorImpl& tensor = impl(x);
  require(tensor.dtype == dtype, "expected a tensor of type ", dtype, ", got ", x);
  require(!tensor.is_batched(), "this op cannot run under vmap");
  tensor.check_bounds();
  return tensor.first_byte();
}

DType result_type(TensorList tensors) {
  Promotion promotion;
  for (const Tensor& tensor : tensors) {
    if (tensor.defined()) promotion.add(impl(tensor));
  }
  return promotion.result();
}

Tensor as_tensor(const Value& value) {
  if (value.is_tensor()) return value.tensor();
  Tensor result;
  if (value.kind() == Value::Kind::boolean) {
    *elements<bool>(result = uninitialized({}, DType::boolean)) = value.flag();
  } else if (value.kind() == Value::Kind::integer) {
    *elements<int64_t>(result = uninitialized({}, DType::int64)) = value.integer();
  } else {
    *elements<double>(result = uninitialized({}, DType::float64)) = value.real();
  }
  impl(result).number = true;
  return result;
}

bool is_number(const Tensor& x) { return impl(x).number; }

}  // namespace gradsan::detail
