// Tensor: a handle to a strided view of a shared storage. Names and semantics follow PyTorch.
#pragma once

#include <functional>
#include <iosfwd>
#include <limits>
#include <optional>
#include <utility>

#include "gradsan/types.hpp"

namespace gradsan {

struct TensorImpl;
class Index;

/// Sees a tensor's gradient in backward. It returns a replacement, or an undefined Tensor to keep it.
using Hook = std::function<Tensor(const Tensor& gradient)>;

struct BackwardOptions {
  std::optional<bool> retain_graph;  ///< Keep saved tensors for another pass. Default: `create_graph`.
  bool create_graph = false;         ///< Make the gradients differentiable in turn.
  bool allow_unused = false;         ///< `grad` returns an undefined Tensor for an input it does not reach.
};

/// Copies of a Tensor are the same tensor, and `const` protects the handle, not the elements.
class Tensor {
 public:
  /// An undefined tensor, PyTorch's None.
  Tensor() noexcept : impl_(nullptr) {}
  Tensor(const Tensor& other) noexcept;
  Tensor(Tensor&& other) noexcept : impl_(std::exchange(other.impl_, nullptr)) {}
  /// Only for named tensors: `x[0] = y` would rebind a temporary. Write `x[0].copy_(y)` or `index_put_`.
  Tensor& operator=(Tensor other) & noexcept {
    std::swap(impl_, other.impl_);
    return *this;
  }
  ~Tensor() {
    if (impl_ != nullptr) drop();
  }

  // Layout.
  bool defined() const { return impl_ != nullptr; }
  bool is_same(const Tensor& other) const { return impl_ == other.impl_; }
  DType dtype() const;
  std::int64_t dim() const;
  std::int64_t numel() const;
  IntList sizes() const;
  IntList strides() const;
  std::int64_t size(std::int64_t dim, CallSite where = {}) const;
  std::int64_t stride(std::int64_t dim, CallSite where = {}) const;
  std::int64_t storage_offset() const;
  std::int64_t storage_bytes() const;
  bool is_contiguous() const;
  /// The count of in-place writes to this tensor and its views.
  std::int64_t version() const;

  // Values. These leave the graph.
  /// The only element, converted to `T`.
  template <class T = double>
  T item(CallSite where = {}) const {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      return static_cast<T>(integer_item(where));
    } else {
      return static_cast<T>(real_item(where));
    }
  }
  /// The elements in row-major order.
  std::vector<double> to_vector(CallSite where = {}) const;
  /// The first element; the others follow `strides()`. `T` must be the tensor's element type.
  template <class T>
  T* data_ptr(CallSite where = {}) const {
    return static_cast<T*>(checked_pointer(dtype_of<std::remove_const_t<T>>(), !std::is_const_v<T>, where));
  }

  // Autograd.
  bool requires_grad() const;
  Tensor requires_grad_(bool required = true, CallSite where = {}) const;
  bool is_leaf() const;
  /// The accumulated gradient; undefined before the first backward pass.
  Tensor grad() const;
  /// Replaces the accumulated gradient. An undefined tensor clears it.
  void set_grad(const Tensor& gradient, CallSite where = {}) const;
  /// Makes `grad()` available for a tensor that is no leaf.
  void retain_grad(CallSite where = {}) const;
  /// Returns a function that removes the hook.
  std::function<void()> register_hook(Hook hook, CallSite where = {}) const;
  void backward(const Tensor& gradient = {}, BackwardOptions options = {}, CallSite where = {}) const;
  /// The same elements as a constant. Writes to it still count as writes to this tensor.
  Tensor detach(CallSite where = {}) const;
  /// PyTorch's `.data`: like `detach()`, but writes to it are hidden from the version check.
  Tensor data(CallSite where = {}) const;
  /// PyTorch's `x.data = other`.
  void set_data(const Tensor& other, CallSite where = {}) const;
  /// Gives the tensor a name for reports and graphs.
  Tensor named(std::string_view name, CallSite where = {}) const;

  // Copies. `contiguous` and `to` return the tensor itself where nothing has to change.
  Tensor clone(CallSite where = {}) const;
  Tensor contiguous(CallSite where = {}) const;
  Tensor to(DType dtype, CallSite where = {}) const;

  // Views. `reshape` and `flatten` copy where no view exists.
  Tensor view(IntList sizes, CallSite where = {}) const;
  Tensor reshape(IntList sizes, CallSite where = {}) const;
  Tensor flatten(std::int64_t first = 0, std::int64_t last = -1, CallSite where = {}) const;
  Tensor expand(IntList sizes, CallSite where = {}) const;
  Tensor permute(IntList dims, CallSite where = {}) const;
  Tensor transpose(std::int64_t a, std::int64_t b, CallSite where = {}) const;
  Tensor movedim(std::int64_t from, std::int64_t to, CallSite where = {}) const;
  Tensor t(CallSite where = {}) const;
  Tensor squeeze(CallSite where = {}) const;
  Tensor squeeze(std::int64_t dim, CallSite where = {}) const;
  Tensor unsqueeze(std::int64_t dim, CallSite where = {}) const;
  Tensor select(std::int64_t dim, std::int64_t index, CallSite where = {}) const;
  Tensor slice(std::int64_t dim, std::int64_t start,
               std::int64_t end = std::numeric_limits<std::int64_t>::max(), std::int64_t step = 1,
               CallSite where = {}) const;
  Tensor narrow(std::int64_t dim, std::int64_t start, std::int64_t length, CallSite where = {}) const;
  Tensor diagonal(std::int64_t offset = 0, std::int64_t dim1 = 0, std::int64_t dim2 = 1,
                  CallSite where = {}) const;
  Tensor unfold(std::int64_t dim, std::int64_t size, std::int64_t step, CallSite where = {}) const;
  Tensor as_strided(IntList sizes, IntList strides, std::optional<std::int64_t> offset = {},
                    CallSite where = {}) const;
  std::vector<Tensor> split(std::int64_t size, std::int64_t dim = 0, CallSite where = {}) const;
  std::vector<Tensor> split_with_sizes(IntList sizes, std::int64_t dim = 0, CallSite where = {}) const;
  std::vector<Tensor> chunk(std::int64_t chunks, std::int64_t dim = 0, CallSite where = {}) const;
  std::vector<Tensor> unbind(std::int64_t dim = 0, CallSite where = {}) const;

  // Indexing, as in NumPy: `x.index({0, Slice{1, 3}, mask})` is `x[0, 1:3, mask]`.
  Tensor operator[](const Index& index) const;
  Tensor index(List<Index> indices, CallSite where = {}) const;
  Tensor index_put_(List<Index> indices, Operand values, bool accumulate = false) const;

  // In-place writes. Each returns the tensor.
  Tensor copy_(const Tensor& source, CallSite where = {}) const;
  Tensor fill_(Operand value) const;
  Tensor zero_(CallSite where = {}) const;
  Tensor masked_fill_(const Tensor& mask, Operand value) const;
  Tensor add_(Operand other, double alpha = 1) const;
  Tensor sub_(Operand other, double alpha = 1) const;
  Tensor mul_(Operand other) const;
  Tensor div_(Operand other) const;
  Tensor pow_(Operand exponent) const;
  Tensor clamp_(std::optional<Operand> low, std::optional<Operand> high, CallSite where = {}) const;
  Tensor neg_(CallSite where = {}) const;
  Tensor exp_(CallSite where = {}) const;
  Tensor log_(CallSite where = {}) const;
  Tensor sqrt_(CallSite where = {}) const;
  Tensor relu_(CallSite where = {}) const;
  Tensor tanh_(CallSite where = {}) const;
  Tensor sigmoid_(CallSite where = {}) const;
  Tensor uniform_(double low = 0, double high = 1, CallSite where = {}) const;
  Tensor normal_(double mean = 0, double deviation = 1, CallSite where = {}) const;
  Tensor bernoulli_(double probability = 0.5, CallSite where = {}) const;
  Tensor operator+=(Operand other) const { return add_(other); }
  Tensor operator-=(Operand other) const { return sub_(other); }
  Tensor operator*=(Operand other) const { return mul_(other); }
  Tensor operator/=(Operand other) const { return div_(other); }

  // Changes of layout. New memory is zero, and a tensor that is left beyond its storage throws when used.
  Tensor resize_(IntList sizes, CallSite where = {}) const;
  Tensor as_strided_(IntList sizes, IntList strides, std::optional<std::int64_t> offset = {},
                     CallSite where = {}) const;
  /// Takes the storage and the layout of `source`.
  Tensor set_(const Tensor& source, CallSite where = {}) const;
  /// Takes the storage of `source`, with this layout.
  Tensor set_(const Tensor& source, std::int64_t offset, IntList sizes, IntList strides = {},
              CallSite where = {}) const;
  /// PyTorch's `untyped_storage().resize_(bytes)`.
  void resize_storage_(std::int64_t bytes, CallSite where = {}) const;

 private:
  friend struct TensorImpl;
  void drop() noexcept;
  double real_item(CallSite where) const;
  std::int64_t integer_item(CallSite where) const;
  void* checked_pointer(DType dtype, bool writable, CallSite where) const;

  TensorImpl* impl_ = nullptr;
};

std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

/// `start:end:step` in an index. `Slice{}` is `:`.
struct Slice {
  std::int64_t start = 0;
  std::int64_t end = std::numeric_limits<std::int64_t>::max();
  std::int64_t step = 1;
};
/// `None` in an index.
struct NewAxis {};
/// `...` in an index.
struct Ellipsis {};

/// One entry of an index: a position, a Slice, NewAxis, Ellipsis, a mask or an integer tensor.
class Index {
 public:
  template <class T>
    requires(std::is_integral_v<T> && !std::is_same_v<T, bool>)
  Index(T position, CallSite where = {})
      : kind_(Kind::position), slice_{static_cast<std::int64_t>(position)}, where_(where) {}
  Index(Slice slice, CallSite where = {}) : kind_(Kind::slice), slice_(slice), where_(where) {}
  Index(NewAxis, CallSite where = {}) : kind_(Kind::new_axis), where_(where) {}
  Index(Ellipsis, CallSite where = {}) : kind_(Kind::ellipsis), where_(where) {}
  Index(Tensor tensor, CallSite where = {})
      : kind_(Kind::tensor), tensor_(std::move(tensor)), where_(where) {}

 private:
  friend class Tensor;
  friend struct Subscript;
  enum class Kind { position, slice, new_axis, ellipsis, tensor };
  Kind kind_;
  Slice slice_;
  Tensor tensor_;
  CallSite where_;
};

}  // namespace gradsan
