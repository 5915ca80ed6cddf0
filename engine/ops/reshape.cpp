// Views that keep every element: other sizes, or another order of the dimensions.
#include "engine/dispatch/op.hpp"

namespace gradsan {
using namespace detail;
namespace {

using S = const Backward&;
using G = const Tensor&;

Tensor with_layout(const Tensor& x, IntList sizes, IntList strides) {
  return alias_of(x, sizes, strides, x.storage_offset());
}

/// Fills in a -1.
Shape infer_sizes(IntList wanted, IntList given) {
  const int64_t count = count_elements(given);
  Shape sizes(wanted);
  int64_t* unknown = std::find(sizes.begin(), sizes.end(), -1);
  if (unknown != sizes.end()) {
    *unknown = 1;
    const int64_t known = count_elements(sizes);
    require(known != 0, "sizes ", wanted, " leave the -1 open");
    *unknown = count / known;
  }
  require(count_elements(sizes) == count, "sizes ", wanted, " do not hold the ", count, " elements of sizes ",
          given);
  return sizes;
}

/// Splits `x` into runs of dimensions that are evenly spaced in memory; a view exists if the new dimensions
/// divide those runs.
std::optional<Shape> view_strides(const Tensor& x, IntList sizes) {
  if (x.is_contiguous()) return contiguous_strides(sizes);
  Shape strides(sizes.size(), 1);
  size_t unplaced = sizes.size();
  for (int64_t d = x.dim() - 1; d >= 0;) {
    int64_t stride = x.strides()[d], run = x.sizes()[d];
    for (--d; d >= 0 && (x.sizes()[d] == 1 || run == 1 || x.strides()[d] == run * stride); --d) {
      if (run == 1) stride = x.strides()[d];
      run *= x.sizes()[d];
    }
    int64_t covered = 1;
    while (unplaced > 0 && (covered < run || sizes[unplaced - 1] == 1)) {
      strides[--unplaced] = covered * stride;
      covered *= sizes[unplaced];
    }
    if (covered != run) return std::nullopt;
  }
  return strides;
}

Tensor viewed(Args a) {
  const Tensor& x = a[0].tensor();
  const Shape sizes = infer_sizes(a[1].ints(), x.sizes());
  const std::optional<Shape> strides = view_strides(x, sizes);
  require(strides.has_value(), "sizes ", sizes, " are no view of ", x, " with strides ", x.strides(),
          "; use reshape");
  return with_layout(x, sizes, *strides);
}

Tensor reshape_back(S s, G g, size_t) { return g.reshape(s.sizes(0)); }

std::vector<Tensor> batch_view(BatchedCall& call) {
  const Tensor& whole = call.args[0].tensor();
  Shape sizes = infer_sizes(call.args[1].ints(), {whole.sizes().data() + 1, whole.sizes().size() - 1});
  sizes.insert(0, call.batch);
  return {call.op({whole, sizes})};
}

const Op view_op({
    .schema = "view(Tensor self, int[] size)",
    .forward = viewed,
    .derivative = reshape_back,
    .batching = batch_view,
    .aliasing = Aliasing::view,
    .samples = "f(2,3) [2,1,-1]; f(4) [2,2]; f(1) []",
});

const Op unsafe_view_op({
    .schema = "_unsafe_view(Tensor self, int[] size)",
    .forward = viewed,
    .derivative = reshape_back,
    .batching = batch_view,
    .aliasing = Aliasing::temporary,
    .samples = "f(4) [2,2]",
});

const Op reshape_op({
    .schema = "reshape(Tensor self, int[] shape)",
    .composite =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const Shape sizes = infer_sizes(a[1].ints(), x.sizes());
          return view_strides(x, sizes) ? view_op({x, sizes}) : unsafe_view_op({x.contiguous(), sizes});
        },
    .samples = "f(2,3) [3,2]",
});

const Op reshape_alias_op({
    .schema = "_reshape_alias(Tensor self, int[] size, int[] stride)",
    .composite = [](Args a) { return reshape_op({a[0], a[1]}); },
    .samples = "f(2,3) [6] [1]",
});

const Op alias_op({
    .schema = "alias(Tensor self)",
    .forward = [](Args a) { return a[0].tensor().detach(); },
    .derivative = [](S, G g, size_t) { return g; },
    .batching = batch_elementwise,
    .aliasing = Aliasing::view,
    .samples = "f(2,3)",
});

const Op detach_op({
    .schema = "detach(Tensor self)",
    .composite = [](Args a) { return a[0].tensor().detach(); },
    .samples = "i5(2,3)",
});

Tensor expanded(Args a) {
  const Tensor& x = a[0].tensor();
  Shape sizes(a[1].ints()), strides(sizes.size(), 0);
  require(static_cast<int64_t>(sizes.size()) >= x.dim(), "cannot expand ", x, " to ", a[1]);
  for (size_t own = 0, d = sizes.size() - x.dim(); d < sizes.size(); ++own, ++d) {
    if (sizes[d] == -1) sizes[d] = x.sizes()[own];
    require(sizes[d] == x.sizes()[own] || x.sizes()[own] == 1, "cannot expand ", x, " to ", a[1]);
    if (sizes[d] == x.sizes()[own]) strides[d] = x.strides()[own];
  }
  return with_layout(x, sizes, strides);
}

const Op expand_op({
    .schema = "expand(Tensor self, int[] size, bool implicit=False)",
    .forward = expanded,
    .derivative = [](S, G g, size_t) { return g; },
    .batching =
        [](BatchedCall& call) {
          Tensor whole = call.args[0].tensor();
          Shape sizes(call.args[1].ints());
          sizes.insert(0, call.batch);
          while (whole.dim() < static_cast<int64_t>(sizes.size())) whole = whole.unsqueeze(1);
          return std::vector{whole.expand(sizes)};
        },
    .aliasing = Aliasing::view,
    .samples = "f(3,1) [2,-1,2]; f() [2]",
});

Tensor permuted(const Tensor& x, IntList dims) {
  require(static_cast<int64_t>(dims.size()) == x.dim(), dims, " is no order of the dimensions of ", x);
  dim_mask(dims, x.dim());
  Shape sizes, strides;
  for (const int64_t dim : dims) {
    sizes.push_back(x.size(dim));
    strides.push_back(x.stride(dim));
  }
  return with_layout(x, sizes, strides);
}

const Op permute_op({
    .schema = "permute(Tensor self, int[] dims)",
    .forward = [](Args a) { return permuted(a[0].tensor(), a[1].ints()); },
    .derivative =
        [](S s, G g, size_t) {
          const IntList dims = s[1].ints();
          Shape inverse(dims.size());
          for (size_t d = 0; d < dims.size(); ++d) inverse[wrap_dim(dims[d], g.dim())] = d;
          return g.permute(inverse);
        },
    .batching =
        [](BatchedCall& call) {
          Shape dims{0};
          for (const int64_t dim : call.args[1].ints()) dims.push_back(wrap_dim(dim, call.inner_rank(0)) + 1);
          return std::vector{call.args[0].tensor().permute(dims)};
        },
    .aliasing = Aliasing::view,
    .samples = "f(2,3,2) [2,0,-2]",
});

Tensor transposed(const Tensor& x, int64_t first, int64_t second) {
  first = wrap_dim(first, x.dim());
  second = wrap_dim(second, x.dim());
  Shape sizes(x.sizes()), strides(x.strides());
  if (first != second) {
    std::swap(sizes[first], sizes[second]);
    std::swap(strides[first], strides[second]);
  }
  return with_layout(x, sizes, strides);
}

const Op transpose_op({
    .schema = "transpose.int|default(Tensor self, int dim0, int dim1)",
    .forward = [](Args a) { return transposed(a[0].tensor(), a[1].integer(), a[2].integer()); },
    .derivative = [](S s, G g, size_t) { return transpose_op({g, s[1], s[2]}); },
    .batching = batch_along_dims,
    .aliasing = Aliasing::view,
    .samples = "f(2,3,2) 0 -2",
});

const Op t_op({
    .schema = "t(Tensor self)",
    .forward =
        [](Args a) {
          require(a[0].tensor().dim() <= 2, "expected at most 2 dimensions, got ", a[0]);
          return transposed(a[0].tensor(), 0, -1);
        },
    .derivative = [](S, G g, size_t) { return g.t(); },
    .batching =
        [](BatchedCall& call) {
          require(call.inner_rank(0) <= 2, "expected at most 2 dimensions, got ", call.inner_rank(0));
          return std::vector{call.args[0].tensor().transpose(call.inner_rank(0) == 2 ? -2 : -1, -1)};
        },
    .aliasing = Aliasing::view,
    .samples = "f(2,3); f(3)",
});

Tensor squeezed(const Tensor& x, std::uint64_t candidates) {
  Shape sizes, strides;
  for (int64_t d = 0; d < x.dim(); ++d) {
    if ((candidates >> d & 1) != 0 && x.sizes()[d] == 1) continue;
    sizes.push_back(x.sizes()[d]);
    strides.push_back(x.strides()[d]);
  }
  return with_layout(x, sizes, strides);
}

std::uint64_t squeeze_candidates(Values args, int64_t rank) {
  return args.size() == 1 ? dim_mask({}, rank) : args[1].ints().empty() ? 0 : dim_mask(args[1].ints(), rank);
}

std::vector<Tensor> batch_squeeze(BatchedCall& call) {
  const std::uint64_t candidates = squeeze_candidates(call.args, call.inner_rank(0));
  Shape dims;
  for (int64_t d = 0; d < call.inner_rank(0); ++d) {
    if ((candidates >> d & 1) != 0) dims.push_back(d + 1);
  }
  return {op_named("squeeze.dims")({call.args[0], dims})};
}

constexpr OpDef squeeze_overload(std::string_view schema, Compute forward, std::string_view samples) {
  return {.schema = schema,
          .forward = forward,
          .derivative = reshape_back,
          .batching = batch_squeeze,
          .aliasing = Aliasing::view,
          .samples = samples};
}

template <size_t ArgumentCount>
Tensor squeeze_forward(Args a) {
  return squeezed(a[0].tensor(), squeeze_candidates(Values(a, ArgumentCount), a[0].tensor().dim()));
}

const Op squeeze_op(squeeze_overload("squeeze(Tensor self)", squeeze_forward<1>, "f(1,3,1)"));
const Op squeeze_dim_op(squeeze_overload("squeeze.dim(Tensor self, int dim)", squeeze_forward<2>,
                                         "f(1,3,1) -1; f(3) 0"));
const Op squeeze_dims_op(squeeze_overload("squeeze.dims(Tensor self, int[] dim)", squeeze_forward<2>,
                                          "f(1,3,1) [0,1]"));

const Op unsqueeze_op({
    .schema = "unsqueeze(Tensor self, int dim)",
    .forward =
        [](Args a) {
          const Tensor& x = a[0].tensor();
          const int64_t dim = wrap_dim(a[1].integer(), x.dim() + 1);
          Shape sizes(x.sizes()), strides(x.strides());
          strides.insert(dim, dim < x.dim() ? checked_mul(sizes[dim], strides[dim]) : 1);
          sizes.insert(dim, 1);
          return with_layout(x, sizes, strides);
        },
    .derivative = [](S s, G g, size_t) { return g.squeeze(s[1].integer()); },
    .batching =
        [](BatchedCall& call) {
          return std::vector{
              call.args[0].tensor().unsqueeze(wrap_dim(call.args[1].integer(), call.inner_rank(0) + 1) + 1)};
        },
    .aliasing = Aliasing::view,
    .samples = "f(2,3) 1; f() -1",
});

}  // namespace

Tensor Tensor::view(IntList sizes, CallSite where) const { return view_op({*this, sizes}, where); }
Tensor Tensor::reshape(IntList sizes, CallSite where) const { return reshape_op({*this, sizes}, where); }
Tensor Tensor::expand(IntList sizes, CallSite where) const { return expand_op({*this, sizes}, where); }
Tensor Tensor::permute(IntList dims, CallSite where) const { return permute_op({*this, dims}, where); }
Tensor Tensor::transpose(int64_t a, int64_t b, CallSite where) const {
  return transpose_op({*this, a, b}, where);
}
Tensor Tensor::t(CallSite where) const { return t_op({*this}, where); }
Tensor Tensor::squeeze(CallSite where) const { return squeeze_op({*this}, where); }
Tensor Tensor::squeeze(int64_t dim, CallSite where) const { return squeeze_dim_op({*this, dim}, where); }
Tensor Tensor::unsqueeze(int64_t dim, CallSite where) const { return unsqueeze_op({*this, dim}, where); }

Tensor Tensor::flatten(int64_t first, int64_t last, CallSite where) const {
  const Entry entry("flatten", where);
  first = wrap_dim(first, dim());
  last = wrap_dim(last, dim());
  require(first <= last, "the first dimension, ", first, ", comes after the last, ", last);
  if (dim() == 0) return reshape({1});
  if (first == last) return *this;
  Shape merged(sizes());
  for (; last > first; --last) {
    merged[first] *= merged[last];
    merged.erase(last);
  }
  return reshape(merged);
}

Tensor Tensor::movedim(int64_t from, int64_t to, CallSite where) const {
  const Entry entry("movedim", where);
  from = wrap_dim(from, dim());
  Shape order;
  for (int64_t d = 0; d < dim(); ++d) {
    if (d != from) order.push_back(d);
  }
  if (dim() > 0) order.insert(wrap_dim(to, dim()), from);
  return permute(order);
}

}  // namespace gradsan
