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

/// The stride of a dimension of size 1 is arbitrary.
bool have_same_steps(const TensorImpl& a, const TensorImpl& b) {
  if (a.strides.size() != b.strides.size()) return false;
  for (size_t dim = 0; dim < a.strides.size(); ++dim) {
    if (a.strides[dim] != b.strides[dim] && (a.sizes[dim] != 1 || b.sizes[dim] != 1)) return false;
  }
  return true;
}

bool certainly_overlaps_in_part(const TensorImpl& target, const TensorImpl& source) {
  if (target.storage.get() != source.storage.get() || target.numel == 0 || source.numel == 0) return false;
  const int64_t target_begin = target.offset * element_size(target.dtype);
  const int64_t source_begin = source.offset * element_size(source.dtype);
  if (target_begin >= source.end_byte || source_begin >= target.end_byte) return false;
  const bool same_bytes = target_begin == source_begin && target.end_byte == source.end_byte;
  if (same_bytes && have_same_steps(target, source)) return false;
  return is_dense(target.sizes, target.strides) && is_dense(source.sizes, source.strides);
}

/// Refuses the overlaps that PyTorch refuses. With any other the result depends on the order of the writes,
/// as it does there, and the analyzers report it.
void check_overlap(const Call& call) {
  const Tensor& self = call.args[0].tensor();
  const TensorImpl& target = impl(self);
  if (call.op.name() == "fill" || call.op.name() == "zero") return;
  if (!target.contiguous && is_expanded(target)) {
    fail_as(ErrorKind::overlap,
            {"several elements of the written tensor (strides ", target.strides,
             ") share one address; clone it first"},
            {self});
  }
  for (size_t arg = 1; arg < call.args.size(); ++arg) {
    for (const Tensor& operand : call.args[arg].held_tensors()) {
      if (!operand.defined() || !certainly_overlaps_in_part(target, impl(operand))) continue;
      fail_as(ErrorKind::overlap, {"the written tensor partly overlaps an operand; clone the operand first"},
              {self, operand});
    }
  }
}

void write(const Call& call) {
  const Tensor& self = call.args[0].tensor();
  const MapDestination destination(call.op.single_map ? &self : nullptr);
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
  const Entry entry(name().empty() ? name() : parsed().in_place_name, where);
  const Call call(*this, given);
  require(!!forward && aliasing == Aliasing::none && given[0].is_tensor(), "this op has no in-place form");
  const Tensor& self = call.args[0].tensor();
  if (call.is_batched) {
    write_batched(*this, call.args);
    return self;
  }
  if (thread_state.in_kernel) {
    check_overlap(call);
    write(call);
    return self;
  }
  const bool tracked = call.is_tracked() && is_floating(self.dtype());
  check_writable(self, tracked);
  check_overlap(call);
  Ref<OpNode> node;
  if (tracked) {
    node = OpNode::make(*this, call.args.data());
    node->save_inputs(call.args.data(), true);
  }
  record::OpEvent event(*this, call.args, true, tracked);
  write(call);
  bump_version(self, name());
  if (node) {
    rebase(self, *node);
    node->save_results(TensorList(&self, 1));
  }
  event.finish(TensorList(&self, 1), node.get());
  return self;
}

}  // namespace gradsan::detail
