// Seeded normal numbers that cost no more than a copy. They are runs from one table at random places, so they
// suit directions and noise, not statistics.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gradsan/tensor.hpp"

namespace gradsan::check {

inline constexpr std::size_t run_length = 251;  // prime, so that runs do not line up with rows

// A new seed from two.
std::uint64_t mix(std::uint64_t a, std::uint64_t b);

const double* gaussian_run(std::uint64_t seed);

// Calls `use(i, number)` for each `i` below `count`.
template <class Use>
void for_each_gaussian(std::size_t count, std::uint64_t seed, Use use) {
  for (std::size_t done = 0; done < count; done += run_length) {
    const double* const run = gaussian_run(mix(seed, done));
    for (std::size_t i = 0, length = std::min(run_length, count - done); i < length; ++i)
      use(done + i, run[i]);
  }
}

// A contiguous float64 tensor of them.
Tensor gaussian(IntList sizes, std::uint64_t seed);

// `x` times `offset + size * gaussian`, contiguous.
Tensor times_gaussian(const Tensor& x, double offset, double size, std::uint64_t seed);

}  // namespace gradsan::check
