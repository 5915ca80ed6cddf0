#include "engine/registry.hpp"

namespace gradsan {

bool has_kink(std::string_view name) {
  constexpr std::string_view names =
      " abs amax amin aminmax atan2 binary_cross_entropy ceil celu clamp clamp_max clamp_min copysign dist "
      "elu"
      " elu_backward floor floor_divide fmax fmin fmod frac grid_sampler_2d hardshrink hardsigmoid hardswish "
      "hardtanh"
      " hardtanh_backward heaviside hypot index_reduce leaky_relu leaky_relu_backward linalg_vector_norm max "
      "maximum"
      " median min minimum nan_to_num nanmedian norm remainder renorm round scatter_reduce sgn sign "
      "softshrink std"
      " std_mean threshold threshold_backward trunc _cdist_forward _pdist_forward _prelu_kernel ";
  return names.find(" " + std::string(name) + " ") != std::string_view::npos;
}

}  // namespace gradsan
