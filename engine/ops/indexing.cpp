// Reading and writing elements at positions that tensors give.
#include "engine/dispatch/op.hpp"
#include "engine/kernels/parallel.hpp"
#include "engine/kernels/walk.hpp"

namespace gradsan {
using namespace detail;
namespace {

using S = const Backward&;
using G = const Tensor&;

Tensor nonzero_positions(Args a) {
  const Tensor mask = dense_copy(a[0].tensor(), DType::boolean);
  const bool* set = elements<bool>(mask);
  const IntList sizes = mask.sizes();
  Tensor result = uninitialized({std::count(set, set + mask.numel(), true), mask.dim()}, DType::int64);
  int64_t* row = elements<int64_t>(result);
  for (int64_t i = 0, count = mask.numel(); i < count; ++i) {
    if (!set[i]) continue;
    for (int64_t d = sizes.size(), rest = i; d-- > 0; rest /= sizes[d]) row[d] = rest % sizes[d];
    row += sizes.size();
  }
  return result;
}

const Op nonzero_op({.schema = "nonzero(Tensor self)",
                     .forward = nonzero_positions,
                     .samples = "f(2,3); f()"});

Tensor gathered(Args a) {
  const Tensor x = a[0].tensor().dim() == 0 ? a[0].tensor().view({1}) : a[0].tensor();
  const Tensor index = a[2].tensor().dim() == 0 ? a[2].tensor().view({1}) : a[2].tensor();
  const int64_t dim = wrap_dim(a[1].integer(), x.dim()), size = x.sizes()[dim];
  if (index.numel() == 0) return uninitialized(index.sizes(), x.dtype());
  bool fits = index.dtype() == DType::int64 && index.dim() == x.dim() && size > 0;
  for (int64_t d = 0; fits && d < x.dim(); ++d) fits = d == dim || index.sizes()[d] <= x.sizes()[d];
  require(fits, "the index ", index, " does not fit ", x, " along dimension ", dim);

  Shape strides(x.strides());
  const int64_t stride = std::exchange(strides[dim], 0);
  const Tensor row_starts = alias_of(x, index.sizes(), strides, x.storage_offset());
  const Tensor result = uninitialized(index.sizes(), x.dtype());
  const Walk walk({&impl(result), &impl(index), &impl(row_starts)});
  with_element_type(x.dtype(), [&]<class T>(T) {
    parallel_for(walk.count(), 2, [&](int64_t begin, int64_t end) {
      walk.rows(begin, end, [&](std::byte* const* pointers, int64_t length) {
        for (int64_t i = 0; i < length; ++i) {
          const int64_t position = *reinterpret_cast<const int64_t*>(pointers[1] + i * walk.step(1));
          require(position >= 0 && position < size, "index ", position,
                  " is out of range for a dimension of size ", size);
          reinterpret_cast<T*>(pointers[0])[i] =
              reinterpret_cast<const T*>(pointers[2] + i * walk.step(2))[position * stride];
        }
      });
    });
  });
  return result.view(a[2].tensor().sizes());
}

const Op gather_op({
    .schema = "gather(Tensor self, int dim, Tensor index, bool sparse_grad=False)",
    .forward = gathered,
    .saves = "self, index",
    .derivative =
        [](S s, G g, size_t) {
          static const Op& scatter_add = op_named("scatter_add");
          return scatter_add({zeros(s.sizes(0), g.dtype()), s[1], s.input(2), g});
        },
    .batching = batch_along_dims,
    .samples = "f(2,3) 1 i3(2,4); f(3,3) 0 i3(2,2); f() 0 i1()",
});

/// An index by tensors, reduced to picking rows: with its dimensions in `order`, the indexed tensor is
/// [outer, rows, inner], and the result is [outer, positions, inner].
class RowIndex {
 public:
  RowIndex(const Tensor& x, TensorList indices) {
    for (const Tensor& index : indices) add(x, index);
    require(static_cast<int64_t>(by_dim_.size()) <= x.dim(), "too many indices for ", x);
    by_dim_.resize(x.dim());
    arrange(x);
  }

  /// Calls `copy(offset in the tensor, offset in the result, length)` for each row.
  template <class Copy>
  void for_each_row(const Copy& copy) const {
    if (count_elements(result_sizes) == 0) return;
    const int64_t* positions = elements<int64_t>(positions_);
    const int64_t count = positions_.numel();
    for (int64_t o = 0; o < outer_; ++o) {
      for (int64_t i = 0; i < count; ++i)
        copy((o * rows_ + positions[i]) * inner_, (o * count + i) * inner_, inner_);
    }
  }

  Shape order, result_sizes;

 private:
  void add(const Tensor& x, const Tensor& index) {
    if (!index.defined() || index.dtype() == DType::int64) return by_dim_.push_back(index);
    require(index.dtype() == DType::boolean && index.dim() > 0,
            "an index must be int64, or a bool mask with dimensions, not ", index);
    const size_t first = by_dim_.size();
    require(first + index.dim() <= x.sizes().size() &&
                index.sizes() == IntList(x.sizes().data() + first, index.dim()),
            "the mask ", index, " does not match ", x, " from dimension ", first, " on");
    for (const Tensor& column : nonzero(index).unbind(1)) by_dim_.push_back(column);
  }

  /// As in NumPy, the indexed dimensions stay in place if they are neighbours, and else come first.
  void arrange(const Tensor& x) {
    Shape indexed, others;
    for (int64_t d = 0; d < x.dim(); ++d) (by_dim_[d].defined() ? indexed : others).push_back(d);
    const bool neighbours =
        !indexed.empty() && indexed.back() - indexed[0] + 1 == static_cast<int64_t>(indexed.size());
    const size_t before = neighbours ? indexed[0] : 0;
    flatten_positions(x, indexed);
    for (size_t i = 0; i <= others.size(); ++i) {
      if (i == before) {
        order.append(indexed);
        result_sizes.append(positions_.sizes());
      }
      if (i == others.size()) break;
      order.push_back(others[i]);
      (i < before ? outer_ : inner_) *= result_sizes.push_back(x.sizes()[others[i]]);
    }
  }

  void flatten_positions(const Tensor& x, IntList dims) {
    Shape sizes;
    for (const int64_t d : dims) sizes = broadcast_sizes(sizes, by_dim_[d].sizes());
    positions_ = zeroed(sizes, DType::int64);
    int64_t* positions = elements<int64_t>(positions_);
    for (const int64_t d : dims) {
      const int64_t size = x.sizes()[d];
      const Tensor index = dense(by_dim_[d].expand(sizes));
      const int64_t* values = elements<int64_t>(index);
      for (int64_t i = 0, count = index.numel(); i < count; ++i) {
        require(values[i] >= -size && values[i] < size, "index ", values[i],
                " is out of range for dimension ", d, " of size ", size);
        positions[i] = positions[i] * size + (values[i] < 0 ? values[i] + size : values[i]);
      }
      rows_ *= size;
    }
  }

  std::vector<Tensor> by_dim_;
  Tensor positions_;
  int64_t outer_ = 1, rows_ = 1, inner_ = 1;
};

Tensor indexed(Args a) {
  const RowIndex index(a[0].tensor(), a[1].tensors());
  const Tensor source = dense(a[0].tensor().permute(index.order));
  Tensor result = uninitialized(index.result_sizes, source.dtype());
  with_element_type(source.dtype(), [&]<class T>(T) {
    const T* from = elements<T>(source);
    T* to = elements<T>(result);
    index.for_each_row(
        [&](int64_t row, int64_t place, int64_t length) { std::copy_n(from + row, length, to + place); });
  });
  return result;
}

/// Where an index repeats, the last write stays.
Tensor with_values_put(Args a) {
  const Tensor& x = a[0].tensor();
  const RowIndex index(x, a[1].tensors());
  const bool accumulate = a[3].flag();
  const Tensor result = dense_copy(x.permute(index.order), x.dtype());
  const Tensor values = uninitialized(index.result_sizes, x.dtype());
  copy_elements(values, a[2].tensor());
  with_element_type(x.dtype(), [&]<class T>(T) {
    const T* from = elements<T>(values);
    T* to = elements<T>(result);
    index.for_each_row([&](int64_t row, int64_t place, int64_t length) {
      for (int64_t i = 0; i < length; ++i)
        to[row + i] = accumulate ? to[row + i] + from[place + i] : from[place + i];
    });
  });
  Shape inverse(index.order.size());
  for (size_t d = 0; d < inverse.size(); ++d) inverse[index.order[d]] = d;
  return dense(result.permute(inverse));
}

std::vector<Tensor> saved_indices(S s) {
  std::vector<Tensor> indices(s.count(1));
  for (size_t i = 0; i < indices.size(); ++i) indices[i] = s.input(1, i);
  return indices;
}

extern const Op index_put_op;

std::vector<Tensor> batch_index(BatchedCall& call) {
  std::vector<Tensor> indices = call.args[1].tensors().vec();
  const auto is_defined = [](const Tensor& index) { return index.defined(); };
  const auto gap =
      std::find_if_not(std::find_if(indices.begin(), indices.end(), is_defined), indices.end(), is_defined);
  // Indices that are apart would move in front of the batch.
  if (call.mapped[1] || std::any_of(gap, indices.end(), is_defined)) return batch_by_loop(call);
  indices.insert(indices.begin(), Tensor());
  return {call.op({call.args[0], indices})};
}

const Op index_op({
    .schema = "index.Tensor(Tensor self, Tensor?[] indices)",
    .forward = indexed,
    .saves = "indices",
    .derivative =
        [](S s, G g, size_t) {
          return index_put_op({zeros(s.sizes(0), g.dtype()), saved_indices(s), g, true});
        },
    .batching = batch_index,
    .samples = "f(3,2) {i3(4)}; f(2,3,2) {None i3(2,1) i2(2)}; f(2,3,2) {i2(3) None i2(3)}",
});

/// A value that a later one overwrote has no effect, so it gets no gradient. PyTorch gives it one.
Tensor values_gradient(const Tensor& grad, TensorList indices) {
  Tensor picked = index_op({grad, indices});
  const auto is_mask = [](const Tensor& index) {
    return !index.defined() || index.dtype() == DType::boolean;
  };
  if (std::all_of(indices.begin(), indices.end(), is_mask)) return picked;
  const Tensor numbers = arange(picked.numel()).view(picked.sizes());
  const Tensor last_writers = index_put_op({zeros(grad.sizes(), DType::int64), indices, numbers});
  return where(index_op({last_writers, indices}) == numbers, picked, 0);
}

const Op index_put_op({
    .schema = "index_put(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False)",
    .forward = with_values_put,
    .saves = "indices",
    .derivative =
        [](S s, G g, size_t arg) {
          const std::vector<Tensor> indices = saved_indices(s);
          if (s[3].flag()) return arg == 0 ? g : index_op({g, indices});
          return arg == 0 ? index_put_op({g, indices, 0}) : values_gradient(g, indices);
        },
    .samples = "f(3,2) {i3(4)} f(4,2) True; f(3,2) {i3(4)} f(2); f(2,3,2) {i2(3) None i2(3)} f(3,3)",
});

const Op index_put_impl_op({
    .schema = "_index_put_impl(Tensor self, Tensor?[] indices, Tensor values, bool accumulate=False, bool "
              "unsafe=False)",
    .composite = [](Args a) { return index_put_op(Values(a, 4)); },
    .samples = "f(3,2) {i3(4)} f(4,2) True",
});

const Op unsafe_index_op({
    .schema = "_unsafe_index.Tensor(Tensor self, Tensor?[] indices)",
    .composite = [](Args a) { return index_op(Values(a, 2)); },
    .samples = "f(3,2) {i3(4)}",
});

}  // namespace

Tensor nonzero(const Tensor& x, CallSite where) { return nonzero_op({x}, where); }

Tensor gather(const Tensor& x, int64_t dim, const Tensor& index, CallSite where) {
  return gather_op({x, dim, index}, where);
}

}  // namespace gradsan
