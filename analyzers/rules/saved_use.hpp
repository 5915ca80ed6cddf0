// Whether a backward formula reads the elements of a tensor that its node saved.
#pragma once

#include <functional>

#include "analyzers/state/entities.hpp"

namespace gradsan::rules {

// `wanted(i)` says whether the pass computes the gradient of the op's input i.
bool reads_values(const state::NodeState& node, const state::Save& save,
                  const std::function<bool(std::size_t)>& wanted);

}  // namespace gradsan::rules
