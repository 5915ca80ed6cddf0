// The cubic convolution kernel of Keys, for numbers and for tensors.
#pragma once

namespace gradsan::detail {

/// The kernel's parameter in PyTorch: without antialiasing, and with it.
constexpr double cubic_sharp = -0.75, cubic_soft = -0.5;

/// The weight at a distance of at most 1.
template <class T>
T cubic_near(const T& x, double a) {
  return ((a + 2) * x - (a + 3)) * x * x + 1;
}

/// The weight at a distance between 1 and 2.
template <class T>
T cubic_far(const T& x, double a) {
  return (((x - 5) * x + 8) * x - 4) * a;
}

/// The weight of neighbour `tap`, from 0 to 3, for a point that lies `fraction` past neighbour 1.
template <class T>
T cubic_weight(int tap, const T& fraction) {
  const T distance = tap < 2 ? fraction + (1 - tap) : (tap - 1) - fraction;
  return tap == 0 || tap == 3 ? cubic_far(distance, cubic_sharp) : cubic_near(distance, cubic_sharp);
}

}  // namespace gradsan::detail
