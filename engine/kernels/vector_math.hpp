// Transcendental functions over arrays, with glibc's vector versions where the machine has them.
#pragma once

#include <cstdint>

namespace gradsan::detail {

enum class Transcendental : std::uint8_t { exp, expm1, log, log1p, sin, cos, tanh, erf, erfc };

/// `out[i] = function(in[i])`. `out` may be `in`.
void evaluate(Transcendental function, const double* in, double* out, std::int64_t count);

}  // namespace gradsan::detail
