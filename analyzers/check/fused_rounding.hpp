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

// The relative error of the sum inside a softmax over `length` classes, or 0 if it is too short to matter.
// The small terms are lost against the largest, so all rows err to one side, and that does not average out.
double normaliser_drift(std::int64_t length, double roundoff);

// `_euclidean_dist` by PyTorch's formula, which loses half its digits between equal rows. `shake` rounds.
Tensor distances_by_products(const Tensor& a, const Tensor& b,
                             const std::function<Tensor(const Tensor&)>& shake);

}  // namespace gradsan::check
