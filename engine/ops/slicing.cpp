// Views of some of the elements, with the ops that put elements back where a view took them from.
#include "engine/dispatch/op.hpp"
#include "engine/kernels/walk.hpp"

namespace gradsan {
using namespace detail;
namespace {

using S = const Backward&;
using G = const Tensor&;

/// Takes the view of `x` that the arguments starting at `a` describe.
using TakeView = Tensor (*)(const Tensor& x, Args a);

int64_t existing_dim(const Tensor& x, const Value& dim) {
  require(x.dim() > 0, "a 0-d tensor has no dimension to index");
  return wrap_dim(dim.integer(), x.dim());
}

int64_t offset_at(const Tensor& x, int64_t dim, int64_t index) {
  return checked_add(x.storage_offset(), checked_mul(index, x.strides()[dim]));
}

Tensor selected(const Tensor& x, Args a) {
  const int64_t dim = existing_dim(x, a[0]), index = a[1].integer(), size = x.sizes()[dim];
  require(index >= -size && index < size, "index ", index, " is out of range for a dimension of size ", size);
  Shape sizes(x.sizes()), strides(x.strides());
  sizes.erase(dim);
  strides.erase(dim);
  return alias_of(x, sizes, strides, offset_at(x, dim, index < 0 ? index + size : index));
}

Tensor sliced(const Tensor& x, Args a) {
  const int64_t dim = existing_dim(x, a[0]), size = x.sizes()[dim], step = a[3].integer();
  require(step > 0, "the step must be positive, not ", step);
  const auto bounded = [size](int64_t index) {
    return std::clamp<int64_t>(index < 0 ? index + size : index, 0, size);
  };
  const int64_t start = bounded(a[1].integer_or(0)), end = bounded(a[2].integer_or(size));
  Shape sizes(x.sizes()), strides(x.strides());
  sizes[dim] = end > start ? (end - start - 1) / step + 1 : 0;
  strides[dim] = checked_mul(strides[dim], step > INT32_MAX && sizes[dim] < 2 ? 1 : step);
  return alias_of(x, sizes, strides, offset_at(x, dim, start));
}

Tensor diagonal_of(const Tensor& x, Args a) {
  const int64_t rows = existing_dim(x, a[1]), columns = existing_dim(x, a[2]);
  require(rows != columns, "the two dimensions must differ");
  const int64_t shift = std::clamp(a[0].integer(), -x.sizes()[rows], x.sizes()[columns]);
  const int64_t first_row = std::max<int64_t>(-shift, 0), first_column = std::max<int64_t>(shift, 0);
  Shape sizes(x.sizes()), strides(x.strides());
  sizes.push_back(std::min(sizes[rows] - first_row, sizes[columns] - first_column));
  strides.push_back(checked_add(strides[rows], strides[columns]));
  for (const int64_t dim : {std::max(rows, columns), std::min(rows, columns)}) {
    sizes.erase(dim);
    strides.erase(dim);
  }
  return alias_of(x, sizes, strides,
                  shift < 0 ? offset_at(x, rows, first_row) : offset_at(x, columns, first_column));
}

Tensor unfolded(const Tensor& x, Args a) {
  const int64_t dim = wrap_dim(a[0].integer(), x.dim()), window = a[1].integer(), step = a[2].integer();
  const int64_t size = x.dim() > 0 ? x.sizes()[dim] : 1;
  require(window >= 0 && window <= size && step > 0, "cannot take windows of ", window, " in steps of ", step,
          " from a dimension of size ", size);
  Shape sizes(x.sizes()), strides(x.strides());
  sizes.push_back(window);
  strides.push_back(x.dim() > 0 ? strides[dim] : 1);
  if (x.dim() > 0) {
    sizes[dim] = (size - window) / step + 1;
    strides[dim] = checked_mul(strides[dim], step);
  }
  return alias_of(x, sizes, strides, x.storage_offset());
}

// The three forms of each view: the view, its adjoint, and a copy in which the view is replaced. In the
// second and third, the view's arguments follow two others.

template <TakeView Take>
Tensor view_forward(Args a) {
  return Take(a[0].tensor(), a + 1);
}

template <TakeView Take>
Tensor adjoint_forward(Args a) {
  const Tensor& grad = a[0].tensor();
  Tensor result = zeroed(a[1].ints(), grad.dtype());
  const Tensor part = Take(result, a + 2);
  may_overlap_itself(part.sizes(), part.strides()) ? accumulate_elements(part, grad)
                                                   : copy_elements(part, grad);
  return result;
}

template <TakeView Take>
Tensor scatter_forward(Args a) {
  Tensor result = dense_copy(a[0].tensor(), a[0].tensor().dtype());
  const Tensor part = Take(result, a + 2);
  require(part.sizes() == a[1].tensor().sizes(), "the source ", a[1], " does not fit the view ", part);
  copy_elements(part, a[1].tensor());
  return result;
}

/// Calls `op` on `leading`, followed by `count` saved arguments from `first` on.
Tensor call_with_saved(const Op& op, Values leading, S s, size_t first, size_t count) {
  Small<Value, 8> args(leading);
  for (size_t i = 0; i < count; ++i) args.push_back(s[first + i]);
  return op(args);
}

template <const Op& Adjoint, size_t Count>
Tensor view_derivative(S s, G g, size_t) {
  return call_with_saved(Adjoint, {g, s.sizes(0)}, s, 1, Count);
}

template <const Op& View, size_t Count>
Tensor adjoint_derivative(S s, G g, size_t) {
  return call_with_saved(View, {g}, s, 2, Count);
}

template <const Op& View, const Op& Scatter, size_t Count>
Tensor scatter_derivative(S s, G g, size_t arg) {
  if (arg == 1) return call_with_saved(View, {g}, s, 2, Count);
  return call_with_saved(Scatter, {g, zeros(s.sizes(1), g.dtype())}, s, 2, Count);
}

constexpr OpDef partial_view(std::string_view schema, Compute forward, decltype(OpDef::derivative) derivative,
                             std::string_view samples) {
  return {.schema = schema,
          .forward = forward,
          .derivative = derivative,
          .batching = batch_along_dims,
          .aliasing = Aliasing::view,
          .samples = samples};
}

extern const Op select_op, slice_op, diagonal_op, unfold_op;

const Op select_backward_op({
    .schema = "select_backward(Tensor grad_output, int[] input_sizes, int dim, int index)",
    .forward = adjoint_forward<selected>,
    .derivative = adjoint_derivative<select_op, 2>,
    .samples = "f(2) [2,3] 1 -1",
});
const Op select_op(partial_view("select.int(Tensor self, int dim, int index)", view_forward<selected>,
                                view_derivative<select_backward_op, 2>, "f(2,3) 1 -1; f(3) 0 1"));
const Op select_scatter_op({
    .schema = "select_scatter(Tensor self, Tensor src, int dim, int index)",
    .forward = scatter_forward<selected>,
    .derivative = scatter_derivative<select_op, select_scatter_op, 2>,
    .samples = "f(2,3) f(2) 1 -1",
});

const Op slice_backward_op({
    .schema = "slice_backward(Tensor grad_output, int[] input_sizes, int dim, int start, int end, int step)",
    .forward = adjoint_forward<sliced>,
    .derivative = adjoint_derivative<slice_op, 4>,
    .samples = "f(2,2) [2,5] 1 1 5 2",
});
const Op slice_op(partial_view(
    "slice.Tensor(Tensor self, int dim=0, int? start=None, int? end=None, int step=1)", view_forward<sliced>,
    view_derivative<slice_backward_op, 4>, "f(2,5) 1 1 None 2; f(4) 0 -3 -1; f(3) 0 2 1"));
const Op slice_scatter_op({
    .schema = "slice_scatter(Tensor self, Tensor src, int dim=0, int? start=None, int? end=None, int step=1)",
    .forward = scatter_forward<sliced>,
    .derivative = scatter_derivative<slice_op, slice_scatter_op, 4>,
    .batching = batch_along_dims,
    .samples = "f(2,5) f(2,2) 1 1 None 2",
});

const Op diagonal_backward_op({
    .schema = "diagonal_backward(Tensor grad_output, int[] input_sizes, int offset, int dim1, int dim2)",
    .forward = adjoint_forward<diagonal_of>,
    .derivative = adjoint_derivative<diagonal_op, 3>,
    .samples = "f(2) [2,3] 1 0 1",
});
const Op diagonal_op(partial_view("diagonal(Tensor self, int offset=0, int dim1=0, int dim2=1)",
                                  view_forward<diagonal_of>, view_derivative<diagonal_backward_op, 3>,
                                  "f(3,3); f(3,2,2) -1 0 2; f(2,2) 5"));
const Op diagonal_scatter_op({
    .schema = "diagonal_scatter(Tensor self, Tensor src, int offset=0, int dim1=0, int dim2=1)",
    .forward = scatter_forward<diagonal_of>,
    .derivative = scatter_derivative<diagonal_op, diagonal_scatter_op, 3>,
    .samples = "f(2,3) f(2) 1",
});

const Op unfold_backward_op({
    .schema = "unfold_backward(Tensor grad_in, int[] input_sizes, int dim, int size, int step)",
    .forward = adjoint_forward<unfolded>,
    .derivative = adjoint_derivative<unfold_op, 3>,
    .samples = "f(3,2) [4] 0 2 1",
});
const Op unfold_op(partial_view("unfold(Tensor self, int dimension, int size, int step)",
                                view_forward<unfolded>, view_derivative<unfold_backward_op, 3>,
                                "f(2,5) 1 3 1; f(5) 0 2 3"));

}  // namespace

Tensor Tensor::select(int64_t dim, int64_t index, CallSite where) const {
  return select_op({*this, dim, index}, where);
}

Tensor Tensor::slice(int64_t dim, int64_t start, int64_t end, int64_t step, CallSite where) const {
  return slice_op({*this, dim, start, end, step}, where);
}

Tensor Tensor::narrow(int64_t dim, int64_t start, int64_t length, CallSite where) const {
  const Entry entry("narrow", where);
  const int64_t whole = size(dim), first = start < 0 ? start + whole : start;
  require(first >= 0 && length >= 0 && first <= whole - length, length, " elements from ", start,
          " on do not fit a dimension of size ", whole);
  return slice(dim, first, first + length);
}

Tensor Tensor::diagonal(int64_t offset, int64_t dim1, int64_t dim2, CallSite where) const {
  return diagonal_op({*this, offset, dim1, dim2}, where);
}

Tensor Tensor::unfold(int64_t dim, int64_t size, int64_t step, CallSite where) const {
  return unfold_op({*this, dim, size, step}, where);
}

Tensor select_scatter(const Tensor& x, const Tensor& source, int64_t dim, int64_t index, CallSite where) {
  return select_scatter_op({x, source, dim, index}, where);
}

Tensor slice_scatter(const Tensor& x, const Tensor& source, int64_t dim, int64_t start, int64_t end,
                     int64_t step, CallSite where) {
  return slice_scatter_op({x, source, dim, start, end, step}, where);
}

}  // namespace gradsan
