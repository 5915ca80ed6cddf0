// Indexing as in NumPy: positions and slices become views, and the tensors that remain go to one op.
#include "engine/dispatch/op.hpp"

namespace gradsan {
using namespace detail;

struct Subscript {
  Subscript(const Tensor& x, List<Index> indices) : view(x) {
    int64_t named = 0, ellipses = 0;
    for (const Index& index : indices) {
      named += dims_named_by(index);
      ellipses += index.kind_ == Index::Kind::ellipsis ? 1 : 0;
    }
    require(ellipses <= 1, "an index can have only one Ellipsis");
    if (named > x.dim()) {
      fail_as(ErrorKind::shape,
              {"too many indices for a tensor of dimension ", x.dim(), ": ", named, " for ", x}, {x});
    }
    for (const Index& index : indices) apply(index, x.dim() - named);
  }

  Tensor view;
  std::vector<Tensor> tensors;  ///< For the dimensions of `view`; empty if the index is a view.

 private:
  static int64_t dims_named_by(const Index& index) {
    if (index.kind_ == Index::Kind::new_axis || index.kind_ == Index::Kind::ellipsis) return 0;
    return index.kind_ == Index::Kind::tensor && index.tensor_.dtype() == DType::boolean ? index.tensor_.dim()
                                                                                         : 1;
  }

  void apply(const Index& index, int64_t unnamed) {
    const Slice& slice = index.slice_;
    switch (index.kind_) {
      case Index::Kind::position:
        view = view.select(dim_, slice.start);
        return;
      case Index::Kind::slice:
        view = view.slice(dim_, slice.start, slice.end, slice.step);
        return skip(1);
      case Index::Kind::new_axis:
        view = view.unsqueeze(dim_);
        return skip(1);
      case Index::Kind::ellipsis:
        return skip(unnamed);
      case Index::Kind::tensor:
        return add_tensor(index.tensor_, dims_named_by(index));
    }
  }

  void skip(int64_t dims) {
    dim_ += dims;
    skipped_ += dims;
  }

  void add_tensor(const Tensor& index, int64_t dims) {
    tensors.resize(tensors.size() + std::exchange(skipped_, 0));
    // A 0-d mask keeps or drops a new dimension.
    if (dims == 0) view = view.unsqueeze(dim_);
    tensors.push_back(dims == 0 ? index.unsqueeze(0) : index);
    dim_ += std::max<int64_t>(dims, 1);
  }

  int64_t dim_ = 0, skipped_ = 0;
};

Tensor Tensor::operator[](const Index& index) const {
  return this->index(List<Index>(&index, 1), index.where_);
}

Tensor Tensor::index(List<Index> indices, CallSite where) const {
  const Entry entry("index", where);
  static const Op &index_op = op_named("index"), &alias_op = op_named("alias");
  const Subscript subscript(*this, indices);
  if (!subscript.tensors.empty()) return index_op({subscript.view, subscript.tensors});
  return subscript.view.is_same(*this) ? alias_op({*this}) : subscript.view;
}

Tensor Tensor::index_put_(List<Index> indices, Operand values, bool accumulate) const {
  const Entry entry("index_put_", values.where());
  static const Op& index_put_op = op_named("index_put");
  const Subscript subscript(*this, indices);
  if (!subscript.tensors.empty()) {
    index_put_op.in_place({subscript.view, subscript.tensors, values, accumulate});
  } else if (accumulate) {
    subscript.view.add_(values);
  } else if (Value(values).is_number()) {
    subscript.view.fill_(values);
  } else {
    Tensor source = Value(values).tensor();
    while (source.dim() > subscript.view.dim() && source.size(0) == 1) source = source.squeeze(0);
    subscript.view.copy_(source);
  }
  return *this;
}

}  // namespace gradsan
