#include "engine/autograd/views.hpp"

#include "engine/dispatch/op_node.hpp"
#include "engine/kernels/memory.hpp"

namespace gradsan::detail {
namespace {

const char* describe_origin(ViewOrigin origin) {
  switch (origin) {
    case ViewOrigin::no_grad:
      return "was taken without grad mode (no_grad)";
    case ViewOrigin::one_of_many:
      return "is one of several that one op returned";
    default:
      return "was returned by a custom Function";
  }
}

/// `retain_grad()` follows the tensor to its new history; hooks stay with the value they were put on.
void set_history(const Tensor& x, Node& node) {
  TensorImpl& tensor = impl(x);
  if (tensor.accumulator && tensor.grad_fn && tensor.grad_fn->hooks) {
    const auto is_own = [&](const auto& entry) {
      return entry.accumulator.get() == tensor.accumulator.get();
    };
    if (std::erase_if(tensor.grad_fn->hooks->retained, is_own) > 0) {
      node.make_hooks().retained.push_back(
          {static_cast<std::uint32_t>(node.outputs.size()), tensor.accumulator});
    }
  }
  node.add_output(x, true);
}

bool shares_base_storage(const TensorImpl& view) {
  return view.storage.get() == impl(view.base).storage.get();
}

}  // namespace

void mark_view(const Tensor& view, const Tensor& source, ViewOrigin origin) {
  const TensorImpl& parent = impl(source);
  TensorImpl& tensor = impl(view);
  const bool inherits = origin == ViewOrigin::ordinary && parent.view_origin != ViewOrigin::ordinary;
  tensor.base = parent.base.defined() ? parent.base : source;
  tensor.view_origin = inherits ? parent.view_origin : origin;
  tensor.view_site = inherits ? parent.view_site : current_site();
  tensor.view_version = tensor.version->value;
}

void refresh_view(const Tensor& view) {
  TensorImpl& tensor = impl(view);
  if (!tensor.grad_fn && !tensor.base.requires_grad()) return;
  if (tensor.view_origin != ViewOrigin::ordinary) {
    fail_as(ErrorKind::stale_view,
            {"the view from ", describe(tensor.view_site), " ", describe_origin(tensor.view_origin),
             ", so its history cannot follow the write by `", tensor.version->last_op, "_` at ",
             describe(tensor.version->last_write), "; clone the view, or take it after the write"},
            {view});
  }
  tensor.view_version = tensor.version->value;
  if (!shares_base_storage(tensor)) return;
  static const Op& as_strided = op_named("as_strided");
  const Value args[] = {tensor.base, tensor.sizes, tensor.strides, tensor.offset};
  const Ref<OpNode> node = OpNode::make(as_strided, args);
  set_history(view, *node);
}

void check_writable(const Tensor& x, bool tracked) {
  const TensorImpl& tensor = impl(x);
  if (tensor.version->inference && !thread_state.inference) {
    fail_as(ErrorKind::other,
            {"a tensor made in inference mode cannot be written outside it; clone it first"}, {x});
  }
  if (!tracked) return;
  if (tensor.view_origin != ViewOrigin::ordinary) {
    fail_as(ErrorKind::view_write,
            {"the view from ", describe(tensor.view_site), " ", describe_origin(tensor.view_origin),
             ", so autograd cannot follow an in-place write to it; write to a clone"},
            {x});
  }
  const bool is_view = tensor.base.defined();
  // PyTorch takes such a view for a leaf until something reads it.
  if (!tensor.grad_fn && !x.is_leaf() && !tensor.base.is_leaf()) {
    fail_as(ErrorKind::leaf_write,
            {"the view from ", describe(tensor.view_site), " was taken before the write at ",
             describe(tensor.version->last_write), " made its base require grad; take the view again"},
            {x});
  }
  if (tensor.requires_grad() && (x.is_leaf() || (is_view && tensor.base.is_leaf()))) {
    fail_as(ErrorKind::leaf_write,
            {"in-place write to ", is_view ? "a view of " : "",
             "a leaf that requires grad; write to a clone, or under NoGrad if this updates a parameter"},
            {x});
  }
}

void rebase(const Tensor& x, Node& node) {
  set_history(x, node);
  TensorImpl& tensor = impl(x);
  if (!tensor.base.defined() || !shares_base_storage(tensor)) return;
  static const Op& scatter = op_named("as_strided_scatter");
  const Value args[] = {tensor.base, x, tensor.sizes, tensor.strides, tensor.offset};
  const Ref<OpNode> copy_slices = OpNode::make(scatter, args);
  // PyTorch frees this node like one that saved a tensor, so a second pass through it throws.
  copy_slices->save(as_tensor(0.0), "write", SavedTensor::Role::as_is, UINT32_MAX);
  set_history(tensor.base, *copy_slices);
  // Later gradients reach the view through its base, so that hooks on the base see them.
  --tensor.view_version;
}

}  // namespace gradsan::detail
