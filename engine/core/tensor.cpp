// The handle, its layout, and reading its values.
#include <cmath>
#include <ostream>

#include "engine/core/errors.hpp"
#include "engine/core/state.hpp"
#include "engine/core/tensor_impl.hpp"
#include "engine/kernels/memory.hpp"
#include "engine/probe/escape_probe.hpp"
#include "engine/record/hooks.hpp"

namespace gradsan {
using namespace detail;
namespace {

void note_escape(const Tensor& x, record::Escape how) {
  if (impl(x).is_batched()) {
    fail_as(ErrorKind::escape, {"under vmap a tensor stands for every sample, so it has no values to read"},
            {x});
  }
  impl(x).check_bounds();
  if (record::on()) record::escape(x, how);
}

template <class T>
T only_element(const Tensor& x, CallSite where) {
  const Entry entry("item", where);
  require(x.numel() == 1, "expected a tensor of one element, got ", x);
  note_escape(x, record::Escape::item);
  T value = *elements<T>(dense(x, dtype_of<T>()));
  if constexpr (std::is_same_v<T, double>) record::nudge_escaping(&value, 1);
  return value;
}

int64_t existing_dim(const Tensor& x, int64_t dim, CallSite where) {
  if (dim >= 0 && dim < x.dim()) return dim;
  const Entry entry("size", where);
  require(x.dim() > 0, "a 0-d tensor has no dimension ", dim);
  return wrap_dim(dim, x.dim());
}

void print_element(std::ostream& out, const Tensor& x, int64_t offset) {
  with_element_type(x.dtype(), [&]<class T>(T) {
    if constexpr (std::is_same_v<T, bool>) {
      out << (elements<T>(x)[offset] ? "true" : "false");
    } else {
      out << elements<T>(x)[offset];
    }
  });
}

void print_elements(std::ostream& out, const Tensor& x, int64_t dim, int64_t offset) {
  if (dim == x.dim()) return print_element(out, x, offset);
  constexpr int64_t edge = 3;
  const int64_t size = x.sizes()[dim];
  const bool shortened = size > 2 * edge && (x.numel() > 200 || x.numel() == 0);
  const std::string separator = dim + 1 == x.dim() ? ", " : ",\n" + std::string(dim + 8, ' ');
  out << '[';
  for (int64_t i = 0; i < size; ++i) {
    if (i > 0) out << separator;
    if (shortened && i == edge) {
      out << "..." << separator;
      i = size - edge;
    }
    print_elements(out, x, dim + 1, offset + i * x.strides()[dim]);
  }
  out << ']';
}

}  // namespace

Tensor::Tensor(const Tensor& other) noexcept : impl_(other.impl_) {
  if (impl_ != nullptr) impl_->retain();
}

void Tensor::drop() noexcept {
  if (impl_->release()) delete impl_;
}

DType Tensor::dtype() const { return impl(*this).dtype; }
int64_t Tensor::dim() const { return impl(*this).sizes.size(); }
int64_t Tensor::numel() const { return impl(*this).numel; }
IntList Tensor::sizes() const { return impl(*this).sizes; }
IntList Tensor::strides() const { return impl(*this).strides; }
int64_t Tensor::size(int64_t dim, CallSite where) const { return sizes()[existing_dim(*this, dim, where)]; }
int64_t Tensor::stride(int64_t dim, CallSite where) const {
  return strides()[existing_dim(*this, dim, where)];
}
int64_t Tensor::storage_offset() const { return impl(*this).offset; }
int64_t Tensor::storage_bytes() const { return impl(*this).storage->bytes; }
bool Tensor::is_contiguous() const { return impl(*this).contiguous; }
int64_t Tensor::version() const { return impl(*this).version->value; }

double Tensor::real_item(CallSite where) const { return only_element<double>(*this, where); }
int64_t Tensor::integer_item(CallSite where) const { return only_element<int64_t>(*this, where); }

std::vector<double> Tensor::to_vector(CallSite where) const {
  const Entry entry("to_vector", where);
  note_escape(*this, record::Escape::copy);
  const Tensor values = dense(*this, DType::float64);
  const double* first = elements<double>(values);
  std::vector<double> result(first, first + numel());
  record::nudge_escaping(result.data(), result.size());
  return result;
}

void* Tensor::checked_pointer(DType dtype, bool writable, CallSite where) const {
  const Entry entry("data_ptr", where);
  note_escape(*this, writable ? record::Escape::writable_pointer : record::Escape::pointer);
  return first_element(*this, dtype);
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor.defined()) return out << "tensor(undefined)";
  if (impl(tensor).is_batched()) return out << "batched(" << impl(tensor).unbatched << ')';
  out << "tensor(";
  if (impl(tensor).end_byte > tensor.storage_bytes()) {
    out << "beyond its storage";
  } else {
    print_elements(out, tensor, 0, 0);
  }
  if (tensor.numel() == 0 || tensor.numel() > 200) out << ", sizes=" << Value(tensor.sizes()).text();
  if (tensor.dtype() != DType::float64) out << ", " << dtype_name(tensor.dtype());
  return out << (tensor.requires_grad() ? ", requires_grad)" : ")");
}

}  // namespace gradsan
