// Seeded normal numbers that cost no more than a copy.
#pragma once

#include <cstdint>

#include "gradsan/tensor.hpp"

namespace gradsan::check {

// A new seed from two.
std::uint64_t mix(std::uint64_t a, std::uint64_t b);

// A contiguous float64 tensor. It takes runs from one table at random places, so it suits directions and noise,
// not statistics.
Tensor gaussian(IntList sizes, std::uint64_t seed);

}  // namespace gradsan::check
