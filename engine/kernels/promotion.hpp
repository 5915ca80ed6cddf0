// PyTorch's type promotion.
#pragma once

#include "engine/core/tensor_impl.hpp"

namespace gradsan::detail {

/// bool, integer or floating.
inline int kind_of(DType dtype) { return static_cast<int>(std::min(dtype, DType::float32)); }

class Promotion {
 public:
  void add(const TensorImpl& tensor) {
    DType& widest = tensor.number ? numbers_ : tensor.sizes.empty() ? scalars_ : arrays_;
    widest = std::max(widest, tensor.dtype);
  }
  DType result() const { return combine(arrays_, combine(scalars_, numbers_)); }

 private:
  static DType combine(DType stronger, DType weaker) {
    return kind_of(weaker) > kind_of(stronger) ? weaker : stronger;
  }
  DType arrays_ = DType::boolean, scalars_ = DType::boolean, numbers_ = DType::boolean;
};

}  // namespace gradsan::detail
