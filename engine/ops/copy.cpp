// Copies, conversions and fills.
#include "engine/ops/pointwise.hpp"

namespace gradsan {
using namespace detail;
namespace {

using S = const Backward&;
using G = const Tensor&;

Tensor pass_through(S, G g, size_t) { return g; }

/// A tensor like `model` that holds `source`: the model itself in an in-place call.
Tensor overwritten(const Tensor& model, const Tensor& source) {
  const Tensor* destination = MapDestination::take();
  Tensor result = destination != nullptr ? *destination : uninitialized_like(model, model.dtype());
  copy_elements(result, source);
  return result;
}

const Op clone_op({
    .schema = "clone(Tensor self, MemoryFormat? memory_format=None)",
    .forward =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          return a[1].is_none() ? overwritten(x, x) : dense_copy(x, x.dtype());
        },
    .derivative = pass_through,
    .batching = batch_elementwise,
    .samples = "f(2,3)",
});

const Op to_copy_op({
    .schema = "_to_copy(Tensor self, ScalarType? dtype=None, ...)",
    .forward =
        [](Args a) {
          Tensor result = uninitialized_like(a[0].tensor(), a[1].dtype_or(a[0].tensor().dtype()));
          copy_elements(result, a[0].tensor());
          return result;
        },
    .derivative = pass_through,
    .batching = batch_elementwise,
    .samples = "f(2,3) float64; i5(3) float32",
});

Tensor source_derivative(S s, G g, size_t arg) { return arg == 0 ? zero_derivative(s, g, arg) : g; }

const Op copy_op({
    .schema = "copy(Tensor self, Tensor src, bool non_blocking=False)",
    .forward = [](Args a) { return overwritten(a[0].tensor(), a[1].tensor()); },
    .derivative = source_derivative,
    .batching = batch_elementwise,
    .single_map = true,
    .samples = "f(2,3) f(2,3); f(2,3) f(3)",
});

const Op fill_op({
    .schema = "fill.Scalar|Tensor(Tensor self, Tensor value)",
    .forward =
        [](Args a) {
          require(a[1].tensor().dim() == 0, "expected a number or a 0-d tensor, got ", a[1]);
          return overwritten(a[0].tensor(), a[1].tensor());
        },
    .derivative = source_derivative,
    .batching =
        [](BatchedCall& call) {
          BatchedCall as_copy{copy_op, call.args, call.mapped, call.batch};
          return batch_elementwise(as_copy);
        },
    .single_map = true,
    .samples = "f(2,3) 1.5; f(2,3) f()",
});

const Op zero_op(pointwise(
    "zero(Tensor self)", [](Args a) { return overwritten(a[0].tensor(), as_tensor(0)); }, "", zero_derivative,
    "f(2,3)"));

const Op local_scalar_dense_op({
    .schema = "_local_scalar_dense(Tensor self)",
    .forward = [](Args a) { return a[0].tensor().reshape({}); },
    .samples = "i5(1)",
});

}  // namespace

Tensor Tensor::clone(CallSite where) const { return clone_op({*this}, where); }

Tensor Tensor::contiguous(CallSite where) const {
  // 0 is PyTorch's contiguous_format.
  return is_contiguous() ? *this : clone_op({*this, 0}, where);
}

Tensor Tensor::to(DType dtype, CallSite where) const {
  return dtype == this->dtype() ? *this : to_copy_op({*this, dtype}, where);
}

Tensor Tensor::copy_(const Tensor& source, CallSite where) const {
  return copy_op.in_place({*this, source}, where);
}
Tensor Tensor::fill_(Operand value) const { return fill_op.in_place({*this, value}, value.where()); }
Tensor Tensor::zero_(CallSite where) const { return zero_op.in_place({*this}, where); }

}  // namespace gradsan
