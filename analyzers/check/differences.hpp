// Finite differences of a program's weighted sum.
#pragma once

#include "analyzers/check/replay.hpp"

namespace gradsan::check {

// Tiny steps get past a sharp bend, but their rounding can hide an error of up to 1%. `precise` takes none.
enum class Steps { any, precise };

// Whether central differences agree with the gradients in `base`: element by element in a small program, and
// else along Gaussian directions.
bool differences_confirm(const Program& program, const Evaluation& base, std::uint64_t seed,
                         Steps steps = Steps::any);

// The slopes to either side of one element.
struct Slopes {
  double left = 0;
  double right = 0;
  double central() const { return (left + right) / 2; }
};
// `position` lies in the target's span, and `step` is relative to the element's size.
Slopes slopes_at(const Program& program, const Evaluation& base, std::size_t target, std::int64_t position,
                 double step);

// The gradients a little way from the recorded point: along a Gaussian direction, or upwards if `seed` is 0.
Evaluation gradients_nearby(const Program& program, double step, std::uint64_t seed);

}  // namespace gradsan::check
