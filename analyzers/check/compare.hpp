// Compares recorded numbers with replayed ones, allowing for the rounding of the run.
#pragma once

#include "analyzers/check/replay.hpp"
#include "analyzers/report.hpp"

namespace gradsan::check {

struct Comparison {
  Verdict verdict = Verdict::pass;
  double norm = 0;  // of the recorded numbers
  double reference_norm = 0;
  double error_norm = 0;
  double noise_norm = 0;  // what rounding may add to it
  bool finite = true;     // false if too few elements can be compared

  // Kept unless it passes:
  Tensor reference;
  Tensor recorded;
  std::vector<std::int64_t> wrong;    // beyond any rounding, the worst first
  std::vector<std::int64_t> unclear;  // beyond the tolerance, but not by enough to be sure

  double relative_error() const { return error_norm == 0 ? 0 : error_norm / std::max(reference_norm, norm); }
  double error_at(std::int64_t position) const;
  // Sets the verdict after a change to `wrong` or `unclear`.
  void settle();
};

struct Measurement {
  std::vector<Comparison> gradients;  // by target
  bool values_agree = true;
  bool drowned = false;  // the gradients are within the rounding, but that is as large as they are
};

// The error that every element is allowed, relative to itself plus the tensor's root mean square.
double base_tolerance(double roundoff);

// The factor that takes the reference closest to the recorded gradient, if it explains nearly all of the
// error.
std::optional<double> constant_factor(const Comparison& comparison, double roundoff);

// Compares each target's gradient and each seed's recorded value with `base`.
Measurement measure(const Program& program, const Evaluation& base, Values& values, std::uint64_t seed);

}  // namespace gradsan::check
