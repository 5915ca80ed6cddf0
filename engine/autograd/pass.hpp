// One backward pass.
#pragma once

#include "engine/autograd/node.hpp"

namespace gradsan::detail {

struct PassRequest {
  TensorList roots;
  TensorList seeds;   ///< One for each root, defined and of its sizes.
  TensorList inputs;  ///< If there are any, their gradients are returned and nothing is accumulated.
  bool retain_graph = false;
  bool create_graph = false;
};

/// An input that no gradient reaches gets an undefined tensor.
std::vector<Tensor> run_pass(const PassRequest& request);

}  // namespace gradsan::detail
