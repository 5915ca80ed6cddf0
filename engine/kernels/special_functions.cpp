#include "engine/kernels/special_functions.hpp"

#include <cmath>
#include <limits>
#include <numbers>

namespace gradsan::detail {
namespace {

using std::numbers::pi;
constexpr double infinite = std::numeric_limits<double>::infinity(),
                 undefined = std::numeric_limits<double>::quiet_NaN();

// B(2), B(4), ..., which carry the asymptotic series to full precision from `series_start` on.
constexpr double bernoulli[] = {1. / 6,  -1. / 30,     1. / 42, -1. / 30,
                                5. / 66, -691. / 2730, 7. / 6,  -3617. / 510};
constexpr double series_start = 12;

double digamma_of(double x) {
  if (x == 0) return std::copysign(infinite, -x);
  if (x < 0)
    return x == std::floor(x) ? undefined : digamma_of(1 - x) - pi / std::tan(pi * (x - std::trunc(x)));
  double result = 0;
  while (x < series_start) result -= 1 / x++;
  double power = 1, degree = 0;
  for (const double b : bernoulli) {
    power /= x * x;
    degree += 2;
    result -= b / degree * power;
  }
  return result + std::log(x) - 0.5 / x;
}

// The sum of (x + k)^-s over all k from 0, by the Euler-Maclaurin formula.
double hurwitz_zeta(double s, double x) {
  double result = 0;
  while (x < series_start + s) result += std::pow(x++, -s);
  double term = s / 2 * std::pow(x, -s - 1), degree = 2;
  for (const double b : bernoulli) {
    result += b * term;
    term *= (s + degree - 1) * (s + degree) / ((degree + 1) * (degree + 2) * x * x);
    degree += 2;
  }
  return result + std::pow(x, 1 - s) / (s - 1) + 0.5 * std::pow(x, -s);
}

}  // namespace

double log_gamma(double x) {
  int sign = 0;
  return ::lgamma_r(x, &sign);
}

double polygamma_of(int order, double x) {
  if (order == 0) return digamma_of(x);
  if (order == 1 && x < 0)
    return std::pow(pi / std::sin(pi * (x - std::trunc(x))), 2) - hurwitz_zeta(2, 1 - x);
  if (x < -1000) return undefined;
  return (order % 2 == 1 ? 1 : -1) * std::tgamma(order + 1) * hurwitz_zeta(order + 1, x);
}

// Newton's method from Winitzki's approximation. Near 1 it works on erfc, where erf has no digits left.
double inverse_erf(double x) {
  const double size = std::abs(x);
  if (!(size < 1)) return size == 1 ? x * infinite : undefined;
  constexpr double a = 0.147;
  const double tail = std::log1p(-size * size), middle = 2 / (pi * a) + tail / 2;
  double y = std::sqrt(std::fmax(std::sqrt(middle * middle - tail / a) - middle, 0));
  for (int step = 0; step < 6; ++step) {
    const double error = size < 0.5 ? std::erf(y) - size : (1 - size) - std::erfc(y);
    y -= error * std::exp(y * y) / (2 * std::numbers::inv_sqrtpi);
  }
  return std::copysign(y, x);
}

}  // namespace gradsan::detail
