// Sizes of float64 tensors. Elements that are not finite count as zero.
#pragma once

#include <cmath>
#include <span>

#include "gradsan/tensor.hpp"

namespace gradsan::check {

// The elements of a contiguous tensor, valid while it lives.
inline std::span<double> elements(const Tensor& tensor) {
  return {tensor.data_ptr<double>(), static_cast<std::size_t>(tensor.numel())};
}

inline double finite_part(double value) { return std::isfinite(value) ? value : 0; }

inline double norm(const Tensor& tensor) {
  const Tensor packed = tensor.detach().contiguous();
  double squares = 0;
  for (const double value : elements(packed)) squares += finite_part(value * value);
  return std::sqrt(squares);
}

inline double root_mean_square(const Tensor& tensor) {
  return tensor.numel() == 0 ? 0 : norm(tensor) / std::sqrt(static_cast<double>(tensor.numel()));
}

}  // namespace gradsan::check
