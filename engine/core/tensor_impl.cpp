#include "engine/core/tensor_impl.hpp"

#include <cstring>

#include "engine/autograd/node.hpp"
#include "engine/core/errors.hpp"
#include "engine/core/state.hpp"
#include "engine/kernels/memory.hpp"
#include "engine/record/frozen.hpp"
#include "engine/record/hooks.hpp"

namespace gradsan {
using namespace detail;

TensorImpl::TensorImpl() = default;

TensorImpl::~TensorImpl() {
  if (trace_role == TraceRole::followed) record::tensor_dies(*this);
  if (accumulator) static_cast<Accumulator&>(*accumulator).orphan();
}

void TensorImpl::set_layout(IntList new_sizes, IntList new_strides, int64_t new_offset) {
  require(new_sizes.size() == new_strides.size(), "sizes ", new_sizes, " and strides ", new_strides,
          " differ in length");
  require(new_offset >= 0, "the storage offset ", new_offset, " is negative");
  const int64_t count = count_elements(new_sizes);
  bool in_order = true;
  int64_t expected = 1;
  for (size_t d = new_sizes.size(); d-- > 0;) {
    require(new_strides[d] >= 0, "strides ", new_strides, " are negative");
    in_order = in_order && (new_sizes[d] == 1 || new_strides[d] == expected);
    expected *= new_sizes[d];
  }
  end_byte = checked_mul(end_of(new_sizes, new_strides, new_offset), element_size(dtype));
  // The lists may be this tensor's own.
  Shape own_sizes(new_sizes), own_strides(new_strides);
  sizes = std::move(own_sizes);
  strides = std::move(own_strides);
  offset = new_offset;
  numel = count;
  contiguous = in_order || count == 0;
}

void TensorImpl::copy_layout(const TensorImpl& other) {
  if (&other == this) return;
  dtype = other.dtype;
  contiguous = other.contiguous;
  sizes.clear();
  sizes.append(other.sizes);
  strides.clear();
  strides.append(other.strides);
  offset = other.offset;
  numel = other.numel;
  end_byte = other.end_byte;
}

void TensorImpl::fail_undefined() { fail_as(ErrorKind::other, {"the tensor is undefined"}); }

void TensorImpl::fail_out_of_bounds() {
  fail_as(ErrorKind::storage,
          {"a tensor of sizes ", sizes, " and strides ", strides, " at offset ", offset,
           " needs a storage of ", end_byte, " bytes, but its storage has ", storage->bytes},
          {handle()});
}

namespace detail {
namespace {

void attach_new_storage(TensorImpl& tensor) {
  tensor.storage = Ref<Storage>::make(tensor.end_byte);
  tensor.version = Ref<Version>::make();
  tensor.version->inference = thread_state.inference;
}

}  // namespace

Storage::Storage(int64_t size) : block(size), bytes(size) {}
Storage::~Storage() = default;

void Storage::resize(int64_t size) {
  Block resized(size);
  const int64_t kept = std::min(size, bytes);
  std::memcpy(resized.data(), block.data(), kept);
  std::memset(resized.data() + kept, 0, size - kept);
  block = std::move(resized);
  bytes = size;
}

void destroy(Storage* storage) {
  if (storage->trace_id != 0) record::storage_dies(*storage);
  delete storage;
}

Tensor uninitialized(IntList sizes, DType dtype) {
  Tensor result = TensorImpl::create();
  TensorImpl& tensor = impl(result);
  tensor.dtype = dtype;
  tensor.numel = count_elements(sizes);
  tensor.end_byte = checked_mul(tensor.numel, element_size(dtype));
  tensor.sizes.append(sizes);
  tensor.strides.resize(sizes.size());
  int64_t stride = 1;
  for (size_t d = sizes.size(); d-- > 0;) {
    tensor.strides[d] = stride;
    stride *= std::max<int64_t>(sizes[d], 1);
  }
  attach_new_storage(tensor);
  return result;
}

Tensor uninitialized_strided(IntList sizes, IntList strides, DType dtype) {
  Tensor result = TensorImpl::create();
  impl(result).dtype = dtype;
  impl(result).set_layout(sizes, strides, 0);
  attach_new_storage(impl(result));
  return result;
}

Tensor alias_of(const Tensor& x, IntList sizes, IntList strides, int64_t offset) {
  const TensorImpl& source = impl(x);
  Tensor result = TensorImpl::create();
  TensorImpl& alias = impl(result);
  alias.dtype = source.dtype;
  alias.set_layout(sizes, strides, offset);
  alias.storage = source.storage;
  alias.version = source.version;
  alias.check_bounds();
  return result;
}

Tensor snapshot(const Tensor& x) {
  const TensorImpl& source = impl(x);
  Tensor result = TensorImpl::create();
  TensorImpl& alias = impl(result);
  alias.copy_layout(source);
  alias.storage = source.storage;
  alias.version = source.version;
  return result;
}

bool is_sole_owner(const Tensor& x) {
  const TensorImpl& tensor = impl(x);
  if (!tensor.is_unique()) return false;
  if (!tensor.base.defined()) return tensor.storage->is_unique();
  return impl(tensor.base).is_unique() && impl(tensor.base).storage.get() == tensor.storage.get() &&
         tensor.storage->references.load(std::memory_order_acquire) == 2;
}

void bump_version(const Tensor& x, std::string_view op) {
  Version& version = *impl(x).version;
  ++version.value;
  version.last_write = current_site();
  version.last_op = op;
}

}  // namespace detail
}  // namespace gradsan
