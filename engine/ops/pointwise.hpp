// Shorthand for defining elementwise primitives.
#pragma once

#include "engine/dispatch/op.hpp"
#include "engine/kernels/elementwise.hpp"

namespace gradsan::detail {

using Derivative = decltype(OpDef::derivative);

/// An op whose forward is a single map over broadcast operands.
constexpr OpDef pointwise(std::string_view schema, Compute forward, std::string_view saves,
                          Derivative derivative, std::string_view samples) {
  return {.schema = schema,
          .forward = forward,
          .saves = saves,
          .derivative = derivative,
          .batching = batch_elementwise,
          .single_map = true,
          .samples = samples};
}

/// The same without a derivative, for ops that give integers or bools.
constexpr OpDef pointwise(std::string_view schema, Compute forward, std::string_view samples) {
  return pointwise(schema, forward, {}, nullptr, samples);
}

/// For a forward that runs more than one map, or one before the map that gives the result.
constexpr OpDef in_several_steps(OpDef definition) {
  definition.single_map = false;
  return definition;
}

/// The derivative of a step function, or of an op that ignores its input.
inline Tensor zero_derivative(const Backward& saved, const Tensor&, size_t arg) {
  return zeros(saved.sizes(arg), saved.dtype(arg));
}

/// The value of a tensor that `is_number`, without counting as a read by the program.
inline double number_in(const Tensor& x) { return *elements<double>(dense(x, DType::float64)); }

}  // namespace gradsan::detail
