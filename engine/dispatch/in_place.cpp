// The in-place form of any primitive.
#include "engine/autograd/views.hpp"
#include "engine/dispatch/batching.hpp"
#include "engine/dispatch/call.hpp"
#include "engine/dispatch/op_node.hpp"
#include "engine/kernels/elementwise.hpp"
#include "engine/kernels/promotion.hpp"
#include "engine/record/hooks.hpp"

namespace gradsan::detail {
namespace {

bool is_expanded(const TensorImpl& x) {
  for (size_t d = 0; d < x.sizes.size(); ++d) {
    if (x.sizes[d] > 1 && x.strides[d] == 0) return x.numel > 0;
  }
  return false;
}

bool same_elements(const TensorImpl& a, const TensorImpl& b) {
  return a.dtype == b.dtype && a.offset == b.offset && IntList(a.sizes) == IntList(b.sizes) &&
         IntList(a.strides) == IntList(b.strides);
}

/// Whether writing `target` may change elements of `source` that are yet to be read.
bool may_clobber(const TensorImpl& target, const TensorImpl& source) {
  if (target.storage.get() != source.storage.get() || same_elements(target, source)) return false;
  return target.numel > 0 && source.numel > 0 && target.offset * element_size(target.dtype) < source.end_byte &&
         source.offset * element_size(source.dtype) < target.end_byte;
}

/// Refuses the overlaps that PyTorch refuses. For the others it returns false, and the result is computed
/// aside before it is written.
bool check_overlap(const Call& call) {
  const Tensor& self = call.args[0].tensor();
  const TensorImpl& target = impl(self);
  const bool fills = call.op.name() == "fill" || call.op.name() == "zero";
  if (!target.contiguous && is_expanded(target) && !fills) {
    fail_as(ErrorKind::overlap,
            {"several elements of the written tensor (strides ", target.strides, ") share one address; clone it first"},
            {self});
  }
  bool direct = target.contiguous || fills || !may_overlap_itself(target.sizes, target.strides);
  for (size_t arg = 1; arg < call.args.size(); ++arg) {
    for (const Tensor& operand : call.args[arg].held_tensors()) {
      if (!operand.defined() || !may_clobber(target, impl(operand))) continue;
      direct = false;
      if (fills || !is_dense(target.sizes, target.strides) || !is_dense(operand.sizes(), operand.strides())) continue;
      if (operand.storage_offset() == target.offset && operand.numel() == target.numel &&
          operand.strides() == IntList(target.strides)) {
        continue;
      }
      fail_as(ErrorKind::overlap, {"the written tensor partly overlaps an operand; clone the operand first"},
              {self, operand});
    }
  }
  return direct;
}

void write(const Call& call, bool direct) {
  const Tensor& self = call.args[0].tensor();
  const MapDestination destination(direct && call.op.single_map ? &self : nullptr);
  const Results results = call.forward();
  const Tensor& result = results[0];
  if (result.is_same(self)) return;
  require(result.sizes() == self.sizes(), "the result ", result, " does not fit the written tensor ", self);
  require(kind_of(result.dtype()) <= kind_of(self.dtype()), "a result of type ", result.dtype(),
          " cannot be written to a tensor of type ", self.dtype());
  const bool aliases = impl(result).storage.get() == impl(self).storage.get();
  copy_elements(self, aliases ? dense_copy(result, result.dtype()) : result);
}

}  // namespace

Tensor Op::in_place(Values given, CallSite where) const {
  const Entry entry(name(), where);
  const Call call(*this, given);
  require(!!forward && aliasing == Aliasing::none && given[0].is_tensor(), "this op has no in-place form");
  const Tensor& self = call.args[0].tensor();
  if (call.is_batched) {
    write_batched(*this, call.args);
    return self;
  }
  if (thread_state.in_kernel) {
    write(call, check_overlap(call));
    return self;
  }
  const bool tracked = call.is_tracked() && is_floating(self.dtype());
  check_writable(self, tracked);
  const bool direct = check_overlap(call);
  Ref<OpNode> node;
  if (tracked) {
    node = OpNode::make(*this, call.args.data());
    node->save_inputs(call.args.data(), true);
  }
  write(call, direct);
  bump_version(self, name());
  if (node) {
    rebase(self, *node);
    node->save_results(TensorList(&self, 1));
  }
  return self;
}

}  // namespace gradsan::detail
