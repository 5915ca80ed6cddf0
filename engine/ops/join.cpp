// Joining tensors, and splitting them into views.
#include "engine/dispatch/op.hpp"

namespace gradsan {
using namespace detail;
namespace {

using S = const Backward&;

/// Each view is an object of its own, even of a tensor that takes no memory.
constexpr int64_t max_pieces = int64_t{1} << 20;

/// PyTorch lets a vector without elements join tensors of any rank.
bool is_placeholder(IntList sizes) { return sizes.size() == 1 && sizes[0] == 0; }

Tensor concatenated(Args a) {
  const TensorList parts = a[0].tensors();
  require(!parts.empty(), "expected at least one tensor");
  const Tensor* first =
      std::find_if(parts.begin(), parts.end(), [](const Tensor& x) { return !is_placeholder(x.sizes()); });
  if (first == parts.end()) return uninitialized({0}, result_type(parts));
  require(first->dim() > 0, "0-d tensors cannot be concatenated; use stack");
  const int64_t dim = wrap_dim(a[1].integer(), first->dim());
  Shape sizes(first->sizes());
  int64_t total = 0;
  for (const Tensor& part : parts) {
    if (is_placeholder(part.sizes())) continue;
    if (part.dim() == first->dim()) sizes[dim] = part.sizes()[dim];
    require(part.sizes() == IntList(sizes), *first, " and ", part, " differ outside dimension ", dim);
    total = checked_add(total, sizes[dim]);
  }
  sizes[dim] = total;
  Tensor result = uninitialized(sizes, result_type(parts));
  int64_t start = 0;
  for (const Tensor& part : parts) {
    if (part.numel() == 0) continue;
    copy_elements(alias_of(result, part.sizes(), result.strides(), start * result.strides()[dim]), part);
    start += part.sizes()[dim];
  }
  return result;
}

void cat_backward(S s) {
  const Tensor grad = s.grad();
  int64_t start = 0;
  for (size_t i = 0, count = s.count(0); i < count; ++i) {
    const IntList sizes = s.sizes(0, i);
    const int64_t length = is_placeholder(sizes) ? 0 : sizes[wrap_dim(s[1].integer(), grad.dim())];
    if (s.needs(0, i)) {
      s.set(0,
            is_placeholder(sizes) ? zeros(sizes, grad.dtype()) : grad.narrow(s[1].integer(), start, length),
            i);
    }
    start += length;
  }
}

const Op cat_op({
    .schema = "cat(Tensor[] tensors, int dim=0)",
    .forward = concatenated,
    .backward = cat_backward,
    .batching = batch_along_dims,
    .samples = "{f(2,3) f(1,3)}; {f(2,1) f(2,0) f(2,2)} -1",
});

const Op stack_op({
    .schema = "stack(Tensor[] tensors, int dim=0)",
    .forward =
        [](Args a) {
          std::vector<Tensor> parts;
          for (const Tensor& part : a[0].tensors()) {
            require(part.sizes() == a[0].tensors()[0].sizes(), a[0].tensors()[0], " and ", part,
                    " differ in sizes");
            parts.push_back(part.unsqueeze(a[1].integer()));
          }
          return cat(parts, a[1].integer());
        },
    .backward =
        [](S s) {
          for (size_t i = 0, count = s.count(0); i < count; ++i) {
            if (s.needs(0, i)) s.set(0, s.grad().select(s[1].integer(), i), i);
          }
        },
    .batching =
        [](BatchedCall& call) {
          const TensorList parts = call.args[0].tensors();
          return std::vector{stack(parts, wrap_dim(call.args[1].integer(), parts[0].dim()) + 1)};
        },
    .samples = "{f(2,3) f(2,3)} 1; {f() f()} -1",
});

std::vector<Tensor> pieces_of(const Tensor& x, IntList lengths, int64_t dim) {
  std::vector<Tensor> pieces;
  int64_t start = 0;
  for (const int64_t length : lengths) {
    pieces.push_back(x.narrow(dim, start, length));
    start += length;
  }
  require(start == x.size(dim), "sizes ", lengths, " do not add up to ", x.size(dim));
  return pieces;
}

std::vector<Tensor> equal_pieces(Args a) {
  const int64_t whole = a[0].tensor().size(a[2].integer()), length = a[1].integer();
  require(length > 0 || (length == 0 && whole == 0), "cannot split ", whole, " elements into pieces of ",
          length);
  const int64_t count = whole == 0 ? 1 : (whole - 1) / length + 1;
  require(count <= max_pieces, count, " pieces are too many");
  std::vector<int64_t> lengths(count, length);
  lengths.back() = whole - length * (count - 1);
  return pieces_of(a[0].tensor(), lengths, a[2].integer());
}

std::vector<Tensor> all_gradients(S s) {
  std::vector<Tensor> gradients(s.result_count());
  for (size_t i = 0; i < gradients.size(); ++i) gradients[i] = s.grad(i);
  return gradients;
}

constexpr OpDef splitting(std::string_view schema, Compute forward, Aliasing aliasing,
                          std::string_view samples) {
  return {.schema = schema,
          .forward = forward,
          .backward = [](S s) { s.set(0, cat(all_gradients(s), s[2].integer())); },
          .batching = batch_along_dims,
          .aliasing = aliasing,
          .samples = samples};
}

std::vector<Tensor> sized_pieces(Args a) { return pieces_of(a[0].tensor(), a[1].ints(), a[2].integer()); }

const Op split_op(splitting("split.Tensor(Tensor self, int split_size, int dim=0)", equal_pieces,
                            Aliasing::one_of_many_views, "f(5,2) 2; f(2,3) 1 -1"));
const Op split_with_sizes_op(splitting("split_with_sizes(Tensor self, int[] split_sizes, int dim=0)",
                                       sized_pieces, Aliasing::one_of_many_views, "f(2,4) [1,0,3] 1"));
const Op unsafe_split_op(splitting("unsafe_split.Tensor(Tensor self, int split_size, int dim=0)",
                                   equal_pieces, Aliasing::view, "f(5,2) 2"));
const Op unsafe_split_with_sizes_op(
    splitting("unsafe_split_with_sizes(Tensor self, int[] split_sizes, int dim=0)", sized_pieces,
              Aliasing::view, "f(2,4) [1,3] 1"));

const Op unbind_op({
    .schema = "unbind.int(Tensor self, int dim=0)",
    .forward =
        [](Args a) {
          const int64_t dim = a[1].integer(), count = a[0].tensor().size(dim);
          require(count <= max_pieces, count, " pieces are too many");
          std::vector<Tensor> pieces(count);
          for (int64_t i = 0; i < count; ++i) pieces[i] = a[0].tensor().select(dim, i);
          return pieces;
        },
    .backward = [](S s) { s.set(0, stack(all_gradients(s), s[1].integer())); },
    .batching = batch_along_dims,
    .aliasing = Aliasing::one_of_many_views,
    .samples = "f(2,3) -1",
});

}  // namespace

Tensor cat(TensorList tensors, int64_t dim, CallSite where) { return cat_op({tensors, dim}, where); }
Tensor stack(TensorList tensors, int64_t dim, CallSite where) { return stack_op({tensors, dim}, where); }

std::vector<Tensor> Tensor::unbind(int64_t dim, CallSite where) const {
  return unbind_op.all({*this, dim}, where);
}

std::vector<Tensor> Tensor::split(int64_t size, int64_t dim, CallSite where) const {
  return split_op.all({*this, size, dim}, where);
}

std::vector<Tensor> Tensor::split_with_sizes(IntList sizes, int64_t dim, CallSite where) const {
  return split_with_sizes_op.all({*this, sizes, dim}, where);
}

std::vector<Tensor> Tensor::chunk(int64_t chunks, int64_t dim, CallSite where) const {
  const Entry entry("chunk", where);
  require(chunks > 0 && chunks <= max_pieces, "cannot make ", chunks, " chunks");
  if (size(dim) == 0) return split_with_sizes(std::vector<int64_t>(chunks), dim);
  return split((size(dim) - 1) / chunks + 1, dim);
}

}  // namespace gradsan
