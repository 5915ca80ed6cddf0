// Runs one recorded op on the engine.
#pragma once

#include "analyzers/check/program.hpp"

namespace gradsan::check {

// The op's results, with the recorded choices. With `verify`, an op that chooses by indices runs on the
// engine as well, and that result is used if it chose the same.
std::vector<Tensor> call(const Instruction& instruction, const std::vector<Tensor>& operands,
                         const trace::Tables& tables, bool verify);

}  // namespace gradsan::check
