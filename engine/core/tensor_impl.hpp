// What a Tensor handle points at.
#pragma once

#include "engine/core/block.hpp"
#include "engine/core/ref.hpp"
#include "engine/core/value.hpp"

namespace gradsan::detail {

/// The recorder's number for an object; 0 until it meets it.
using TraceId = std::uint64_t;

struct Frozen;
void destroy(Frozen* frozen);

/// Whether the trace hears of a tensor's death. Most tensors simply die with their storage.
enum class TraceRole : std::uint8_t { plain, followed, stand_in };

struct Storage : Counted {
  explicit Storage(int64_t size);
  ~Storage();
  /// Keeps the contents, and zeroes what is new.
  void resize(int64_t size);

  Block block;
  int64_t bytes;

  // The recorder's notes.
  bool holds_computed = false;  ///< It belongs to a tensor with a history.
  TraceId trace_id = 0;
  int64_t traced_bytes = -1;
  Ref<Frozen> frozen;
};
void destroy(Storage* storage);

/// Counts the in-place writes to a tensor, its views and its detached aliases.
struct Version : Counted {
  int64_t value = 0;
  bool inference = false;
  bool hidden = false;  ///< The recorder's note that the values come from `data()`.
  CallSite last_write;
  std::string_view last_op;
};
inline void destroy(Version* version) { delete version; }

class Node;
void destroy(Node* node);

/// Views of any but the ordinary origin cannot have their history rewritten after a write.
enum class ViewOrigin : std::uint8_t { ordinary, no_grad, one_of_many, custom_function };

}  // namespace gradsan::detail

namespace gradsan {

struct TensorImpl : detail::Counted {
  // Defined where Node is complete.
  TensorImpl();
  ~TensorImpl();

  static TensorImpl& of(const Tensor& tensor) {
    if (tensor.impl_ == nullptr) [[unlikely]] {
      fail_undefined();
    }
    return *tensor.impl_;
  }
  /// A tensor with nothing set.
  static Tensor create() {
    Tensor tensor;
    tensor.impl_ = new TensorImpl;
    return tensor;
  }
  Tensor handle() {
    retain();
    Tensor tensor;
    tensor.impl_ = this;
    return tensor;
  }

  /// Throws Error for a layout that is negative or overflows. It does not look at the storage.
  void set_layout(IntList new_sizes, IntList new_strides, std::int64_t new_offset);
  void copy_layout(const TensorImpl& other);
  std::byte* first_byte() const {
    return storage->block.data() + (numel == 0 ? 0 : offset * element_size(dtype));
  }
  /// A storage can shrink under its tensors, so every use of the elements starts here.
  void check_bounds() {
    if (end_byte > storage->bytes) [[unlikely]] {
      fail_out_of_bounds();
    }
  }
  bool requires_grad() const {
    return grad_fn || wants_grad || (base.defined() && base.impl_->requires_grad());
  }
  bool is_batched() const { return level != 0; }
  /// The tensor under all levels of vmap.
  TensorImpl& physical() {
    TensorImpl* inner = this;
    while (inner->is_batched()) inner = inner->unbatched.impl_;
    return *inner;
  }

  DType dtype = DType::float64;
  bool contiguous = true;
  bool number = false;      ///< Stands for a C++ or Python number.
  bool wants_grad = false;  ///< A leaf that requires grad.
  detail::Ref<detail::Storage> storage;
  detail::Ref<detail::Version> version;
  detail::Shape sizes, strides;
  std::int64_t offset = 0, numel = 1, end_byte = 0;

  detail::Ref<detail::Node> grad_fn;
  std::uint32_t output = 0;  ///< Which result of `grad_fn` this is.
  detail::ViewOrigin view_origin = detail::ViewOrigin::ordinary;
  detail::Ref<detail::Node> accumulator;  ///< Holds `grad()`.

  Tensor base;                    ///< Of a view; never a view itself.
  std::int64_t view_version = 0;  ///< The version that a view's `grad_fn` describes.
  CallSite view_site;

  /// Under vmap this tensor is one sample, and `unbatched` holds them all along dimension 0.
  Tensor unbatched;
  std::uint64_t level = 0;

  detail::TraceId trace_id = 0;
  detail::TraceRole trace_role = detail::TraceRole::plain;

 private:
  [[noreturn]] static void fail_undefined();
  [[noreturn]] void fail_out_of_bounds();
};

}  // namespace gradsan

namespace gradsan::detail {

inline TensorImpl& impl(const Tensor& tensor) { return TensorImpl::of(tensor); }

/// On a new storage that the layout just fits in.
Tensor uninitialized_strided(IntList sizes, IntList strides, DType dtype);
/// The same elements and version counter, without any history.
Tensor snapshot(const Tensor& x);
/// Whether a write to `x` can be seen through no other tensor.
bool is_sole_owner(const Tensor& x);
void bump_version(const Tensor& x, std::string_view op);

}  // namespace gradsan::detail
