// Rounding inside PyTorch's fused ops, which shaking their operands and results does not show.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "gradsan/tensor.hpp"

namespace gradsan::check {

// The size of the terms that cancel inside an op's backward, for an incoming gradient of 1; else 0.
double cancelled_gain(std::string_view name, const std::vector<Tensor>& operands,
                      const std::vector<Tensor>& results);

// `_euclidean_dist` by PyTorch's formula, which loses half its digits between equal rows. `shake` rounds.
Tensor distances_by_products(const Tensor& a, const Tensor& b,
                             const std::function<Tensor(const Tensor&)>& shake);

}  // namespace gradsan::check
