// Functions of one number that the standard library lacks.
#pragma once

namespace gradsan::detail {

/// Unlike std::lgamma, safe to call from several threads.
double log_gamma(double x);
/// The derivative number `order + 1` of `log_gamma`. Above order 1 it is NaN for `x` below -1000.
double polygamma_of(int order, double x);
double inverse_erf(double x);

}  // namespace gradsan::detail
