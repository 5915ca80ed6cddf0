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

/// Changes nothing if it throws.
void relayout(const Tensor& x, Ref<Storage> storage, IntList sizes, IntList strides, int64_t offset) {
  TensorImpl wanted;
  wanted.dtype = x.dtype();
  wanted.set_layout(sizes, strides, offset);
  if (wanted.end_byte > storage->bytes) storage->resize(wanted.end_byte);
  TensorImpl& tensor = impl(x);
  tensor.copy_layout(wanted);
  tensor.storage = std::move(storage);
  if (tensor.accumulator) tensor.accumulator->outputs[0].sizes = tensor.sizes;
}

}  // namespace

Tensor Tensor::resize_(IntList sizes, CallSite where) const {
  const Entry entry("resize_", where);
  if (requires_grad()) fail_as(ErrorKind::other, {"a tensor that requires grad cannot be resized"}, {*this});
  check_changeable(*this);
  if (sizes == this->sizes()) return *this;
  relayout(*this, impl_->storage, sizes, contiguous_strides(sizes), impl_->offset);
  bump_version(*this, "resize");
  return *this;
}

Tensor Tensor::as_strided_(IntList sizes, IntList strides, std::optional<int64_t> offset, CallSite where) const {
  const Entry entry("as_strided_", where);
  check_changeable(*this);
  const Tensor view = as_strided(sizes, strides, offset);
  relayout(*this, impl_->storage, view.sizes(), view.strides(), view.storage_offset());
  bump_version(*this, "as_strided");
  if (view.impl_->grad_fn) {
    impl_->grad_fn = view.impl_->grad_fn;
    impl_->output = 0;
  }
  return *this;
}

Tensor Tensor::set_(const Tensor& source, CallSite where) const {
  return set_(source, source.storage_offset(), source.sizes(), source.strides(), where);
}

Tensor Tensor::set_(const Tensor& source, int64_t offset, IntList sizes, IntList strides, CallSite where) const {
  const Entry entry("set_", where);
  check_changeable(*this);
  require(!impl(source).is_batched(), "under vmap a tensor's layout cannot change");
  require(source.dtype() == dtype(), "cannot put ", *this, " on the storage of ", source);
  require(!is_grad_enabled() || (!requires_grad() && !source.requires_grad()),
          "this has no derivative; use it under NoGrad, or use copy_");
  relayout(*this, source.impl_->storage, sizes, strides.empty() ? contiguous_strides(sizes) : Shape(strides), offset);
  bump_version(*this, "set");
  return *this;
}

void Tensor::resize_storage_(int64_t bytes, CallSite where) const {
  const Entry entry("resize_storage_", where);
  require(!impl(*this).is_batched(), "under vmap a tensor's layout cannot change");
  require(bytes >= 0, "the size ", bytes, " is negative");
  impl_->storage->resize(bytes);
}

}  // namespace gradsan
