// Compares a claimed gradient with finite differences of a scalar function.
#pragma once

#include "gradsan/gradcheck.hpp"

namespace gradsan::detail {

struct Evaluation {
  double value = 0;
  double rounding = 0;  ///< How far rounding alone can move `value`.
};

struct ScalarProblem {
  std::function<Evaluation(std::span<double>)> evaluate;
  std::vector<double> point;
  std::vector<double> claimed;
  /// The sizes of the inputs whose elements make up `point`, and how messages name them.
  struct Input {
    std::size_t position;
    std::string name;
    std::vector<std::int64_t> sizes;
  };
  std::vector<Input> inputs;
};

/// Standard normal numbers, apart from the generator that the program's tensors come from.
class Normals {
 public:
  explicit Normals(std::uint64_t seed) : state_(seed) {}
  double next();

 private:
  std::uint64_t state_;
};

GradcheckResult compare_with_differences(const ScalarProblem& problem, const GradcheckOptions& options);

}  // namespace gradsan::detail
