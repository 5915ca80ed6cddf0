// Linear maps that work on one axis at a time: average pooling and interpolation.
#pragma once

#include "engine/kernels/windows.hpp"
#include "engine/ops/compose.hpp"

namespace gradsan::detail {

/// Each of `outputs` positions is a weighted sum of at most `width` of `inputs` positions.
class Taps {
 public:
  Taps(int64_t inputs, int64_t outputs, int64_t width);

  void set(int64_t output, int64_t tap, int64_t input, double weight) {
    indices_[output * width_ + tap] = input;
    weights_[output * width_ + tap] = weight;
  }
  Tensor apply(const Tensor& x, int64_t dim) const;
  Tensor apply_adjoint(const Tensor& grad, int64_t dim) const;

 private:
  int64_t inputs_, width_;
  Tensor index_table_, weight_table_;
  int64_t* indices_;
  double* weights_;
};

/// For the last dimensions of a tensor.
using Resampling = std::vector<Taps>;

Tensor resampled(Tensor x, const Resampling& axes);
Tensor resampled_adjoint(Tensor grad, const Resampling& axes);

}  // namespace gradsan::detail
