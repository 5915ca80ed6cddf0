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

// The relative error of a plain running sum of `length` terms. Small terms are lost against the total, so it
// errs to one side, and that does not average out over the rows of a softmax or the elements of a gradient.
double summation_drift(std::int64_t length, double roundoff);

// The error to one side that an op's backward leaves in the gradient of an operand, relative to each element.
double gradient_drift(std::string_view name, const std::vector<Tensor>& operands,
                      const std::vector<Tensor>& results, std::size_t operand, double roundoff);
// Whether that can be other than 0.
bool has_gradient_drift(std::string_view name);

// The result of a batch norm, with each channel shifted by the rounding of its mean.
Tensor with_rounded_mean(const std::vector<Tensor>& operands, const std::vector<Tensor>& results,
                         double roundoff);

// `_euclidean_dist` by PyTorch's formula, which loses half its digits between equal rows. `shake` rounds.
Tensor distances_by_products(const Tensor& a, const Tensor& b,
                             const std::function<Tensor(const Tensor&)>& shake);

}  // namespace gradsan::check
