// Changing a tensor's layout or storage in place. None of this can lead to an access out of bounds: storages
// grow as needed, and a tensor that is left beyond a shrunken storage throws when it is used.
#include "engine/autograd/views.hpp"
#include "engine/record/hooks.hpp"
#include "gradsan/autograd.hpp"

namespace gradsan {
using namespace detail;
namespace {

void check_changeable(const Tensor& x) {
  require(!impl(x).is_batched(), "under vmap a tensor's layout cannot change");
  check_writable(x, x.requires_grad() && is_grad_enabled());
}

constexpr record::LayoutOp resize_op{"resize_", "default", R"(["self","size"])"};
constexpr record::LayoutOp as_strided_op{"as_strided_", "default",
                                         R"(["self","size","stride","storage_offset"])"};
constexpr record::LayoutOp set_op{"set_", "source_Tensor_storage_offset",
                                  R"(["self","source","storage_offset","size","stride"])"};

/// Changes nothing if it throws. The first of `args` is the tensor.
void relayout(const record::LayoutOp& op, Values args, Ref<Storage> storage, IntList sizes, IntList strides,
              int64_t offset) {
  const Tensor& x = args[0].tensor();
  TensorImpl wanted;
  wanted.dtype = x.dtype();
  wanted.set_layout(sizes, strides, offset);
  record::OpEvent event(op, args);
  if (wanted.end_byte > storage->bytes) storage->resize(wanted.end_byte);
  TensorImpl& tensor = impl(x);
  tensor.copy_layout(wanted);
  tensor.storage = std::move(storage);
  if (tensor.accumulator) tensor.accumulator->outputs[0].sizes = tensor.sizes;
  bump_version(x, op.name.substr(0, op.name.size() - 1));
  event.finish({x});
}

}  // namespace

Tensor Tensor::resize_(IntList sizes, CallSite where) const {
  const Entry entry("resize_", where);
  if (requires_grad()) fail_as(ErrorKind::other, {"a tensor that requires grad cannot be resized"}, {*this});
  check_changeable(*this);
  if (sizes == this->sizes()) return *this;
  const Shape wanted(sizes);
  relayout(resize_op, {*this, wanted}, impl_->storage, wanted, contiguous_strides(wanted), impl_->offset);
  return *this;
}

Tensor Tensor::as_strided_(IntList sizes, IntList strides, std::optional<int64_t> offset,
                           CallSite where) const {
  const Entry entry("as_strided_", where);
  check_changeable(*this);
  const Tensor view = as_strided(sizes, strides, offset);
  relayout(as_strided_op, {*this, view.sizes(), view.strides(), offset}, impl_->storage, view.sizes(),
           view.strides(), view.storage_offset());
  if (view.impl_->grad_fn) {
    impl_->grad_fn = view.impl_->grad_fn;
    impl_->output = 0;
  }
  return *this;
}

Tensor Tensor::set_(const Tensor& source, CallSite where) const {
  return set_(source, source.storage_offset(), source.sizes(), source.strides(), where);
}

Tensor Tensor::set_(const Tensor& source, int64_t offset, IntList sizes, IntList strides,
                    CallSite where) const {
  const Entry entry("set_", where);
  check_changeable(*this);
  require(!impl(source).is_batched(), "under vmap a tensor's layout cannot change");
  require(source.dtype() == dtype(), "cannot put ", *this, " on the storage of ", source);
  require(!is_grad_enabled() || (!requires_grad() && !source.requires_grad()),
          "this has no derivative; use it under NoGrad, or use copy_");
  const Shape new_sizes(sizes), new_strides(strides);
  relayout(set_op, {*this, source, offset, new_sizes, new_strides}, source.impl_->storage, new_sizes,
           strides.empty() ? contiguous_strides(sizes) : new_strides, offset);
  return *this;
}

void Tensor::resize_storage_(int64_t bytes, CallSite where) const {
  const Entry entry("resize_storage_", where);
  require(!impl(*this).is_batched(), "under vmap a tensor's layout cannot change");
  require(bytes >= 0, "the size ", bytes, " is negative");
  if (record::on()) record::resizes(*this, bytes);
  impl_->storage->resize(bytes);
}

}  // namespace gradsan
