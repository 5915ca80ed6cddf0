#include "engine/gradcheck/differences.hpp"

#include <cstdio>

#include "engine/core/errors.hpp"
#include "engine/kernels/splitmix.hpp"

namespace gradsan::detail {
namespace {

using Verdict = GradcheckResult::Verdict;

constexpr double first_step = 1e-3, step_ratio = 4;
constexpr int most_steps = 14;
constexpr int directions_per_input = 3;
/// An estimate that is less certain than this share of the gradient confirms nothing.
constexpr double useful_share = 1e-2;

/// Some neighbouring elements of the point, and how far each moves.
struct Direction {
  size_t first;
  std::vector<double> weights;
};

struct Slope {
  enum class Outcome : std::uint8_t { agrees, differs, kink, unclear };
  Outcome outcome = Outcome::unclear;
  size_t element = 0;
  double claimed = 0, numerical = NAN, error = INFINITY;
  double gap() const { return std::isfinite(claimed) ? std::abs(claimed - numerical) : INFINITY; }
};

std::string digits(double number, int count = 7) {
  char text[32];
  std::snprintf(text, sizeof text, "%.*g", count, number);
  return text;
}

class Differences {
 public:
  Differences(const ScalarProblem& problem, const GradcheckOptions& options)
      : problem_(problem), tolerance_(options.tolerance), centre_(at({0, {}}, 0)) {
    for (const double slope : problem.claimed) {
      if (std::isfinite(slope)) scale_ = std::max(scale_, std::abs(slope));
    }
  }

  double centre() const { return centre_.value; }
  bool is_repeatable() const {
    return std::abs(at({0, {}}, 0).value - centre_.value) <= 100 * centre_.rounding;
  }

  /// Central differences at shrinking steps. Each pair of them gives a Richardson estimate, whose distance
  /// from the previous one is its error; a verdict against the claim needs the best of all.
  Slope along(const Direction& direction) const {
    Slope best{.element = direction.first, .claimed = claimed_along(direction)};
    double last_central = NAN, last_estimate = NAN, last_bend = NAN, jump = 0;
    double step = first_step * size_near(direction);
    for (int i = 0; i < most_steps; ++i, step /= step_ratio) {
      const Evaluation up = at(direction, step), down = at(direction, -step);
      const double central = (up.value - down.value) / (2 * step);
      const double bend = (up.value + down.value - 2 * centre_.value) / step;
      const double estimate = central + (central - last_central) / (step_ratio * step_ratio - 1);
      const double noise = 2 * (up.rounding + down.rounding) / step;
      const double error = std::abs(estimate - last_estimate) + noise;
      if (error < best.error) {
        best.numerical = estimate;
        best.error = error;
        // The slopes to both sides meet as the step shrinks, unless there is a kink between them.
        jump = std::abs(bend) > std::max(0.75 * std::abs(last_bend), 8 * noise) ? std::abs(bend) : 0;
        if (best.gap() <= allowed(best) && error <= tolerance_ * std::max(scale_, std::abs(estimate))) break;
      }
      if (noise > 100 * best.error) break;
      std::tie(last_central, last_estimate, last_bend) = std::tuple(central, estimate, bend);
    }
    best.outcome = judge(best, jump);
    return best;
  }

  Slope at_element(size_t element) const { return along({element, {1}}); }

  /// Halves a direction that differs until one element is left, keeping the half that differs more.
  Slope narrow_down(Direction direction) const {
    while (direction.weights.size() > 1) {
      const auto middle = direction.weights.begin() + direction.weights.size() / 2;
      Direction low{direction.first, {direction.weights.begin(), middle}};
      Direction high{direction.first + low.weights.size(), {middle, direction.weights.end()}};
      direction = std::move(along(low).gap() >= along(high).gap() ? low : high);
    }
    return at_element(direction.first);
  }

 private:
  Evaluation at(const Direction& direction, double step) const {
    std::vector<double> point = problem_.point;
    for (size_t i = 0; i < direction.weights.size(); ++i)
      point[direction.first + i] += step * direction.weights[i];
    return problem_.evaluate(point);
  }

  double claimed_along(const Direction& direction) const {
    double sum = 0;
    for (size_t i = 0; i < direction.weights.size(); ++i)
      sum += problem_.claimed[direction.first + i] * direction.weights[i];
    return sum;
  }

  double size_near(const Direction& direction) const {
    double size = 1;
    for (size_t i = 0; i < direction.weights.size(); ++i)
      size = std::max(size, std::abs(problem_.point[direction.first + i]));
    return size;
  }

  double allowed(const Slope& slope) const {
    return tolerance_ * std::max(std::abs(slope.numerical), 1e-3 * scale_) + 4 * slope.error;
  }

  Slope::Outcome judge(const Slope& slope, double jump) const {
    if (!std::isfinite(slope.error)) return Slope::Outcome::unclear;
    if (slope.gap() > allowed(slope)) {
      return slope.gap() <= allowed(slope) + jump ? Slope::Outcome::kink : Slope::Outcome::differs;
    }
    const bool is_flat = scale_ < 1e-12 && slope.error < 1e-6;
    const bool useful = is_flat || slope.error <= useful_share * std::max(scale_, std::abs(slope.claimed));
    return useful ? Slope::Outcome::agrees : Slope::Outcome::unclear;
  }

  const ScalarProblem& problem_;
  double tolerance_;
  Evaluation centre_;
  double scale_ = 0;
};

size_t count_of(const std::vector<Slope>& slopes, Slope::Outcome outcome) {
  return std::count_if(slopes.begin(), slopes.end(),
                       [&](const Slope& slope) { return slope.outcome == outcome; });
}

/// The slopes of single elements for a small input. For a large one those along random directions, followed
/// by that of an element which explains the first that differs.
std::vector<Slope> measure(const Differences& differences, size_t first, size_t count, bool elementwise,
                           Normals& normals) {
  std::vector<Slope> slopes;
  for (size_t i = 0; elementwise && i < count; ++i) slopes.push_back(differences.at_element(first + i));
  for (int i = 0; !elementwise && i < directions_per_input; ++i) {
    Direction direction{first, std::vector<double>(count)};
    for (double& weight : direction.weights) weight = normals.next();
    if (slopes.emplace_back(differences.along(direction)).outcome != Slope::Outcome::differs) continue;
    Slope& element = slopes.emplace_back(differences.narrow_down(std::move(direction)));
    if (element.outcome == Slope::Outcome::kink) return {element};
    element.outcome = Slope::Outcome::differs;
    break;
  }
  return slopes;
}

std::string kind_of_error(const std::vector<Slope>& slopes, const Slope& worst, bool elementwise) {
  if (!std::isfinite(worst.claimed)) return "The gradient is not finite where the function is smooth.";
  const double ratio = worst.claimed / worst.numerical;
  const bool is_constant = std::isfinite(ratio) && slopes.size() > 1 &&
                           std::all_of(slopes.begin(), slopes.end(), [&](const Slope& slope) {
                             return std::abs(slope.claimed - ratio * slope.numerical) <=
                                    1e-5 * std::abs(slope.claimed) + 10 * slope.error * std::abs(ratio);
                           });
  if (is_constant && ratio == 0) return "The whole gradient is zero, as if the graph were cut.";
  if (is_constant && std::abs(ratio + 1) < 1e-5) return "The whole gradient has the wrong sign.";
  if (is_constant) return concat({"The whole gradient is ", digits(ratio, 5), " times the right one."});
  if (!elementwise) return "The element was found by halving a random direction; others may be wrong too.";
  return concat(
      {count_of(slopes, Slope::Outcome::differs), " of its ", slopes.size(), " elements are wrong."});
}

GradcheckResult failure(const ScalarProblem::Input& input, size_t first, const std::vector<Slope>& slopes,
                        bool elementwise) {
  const auto is_milder = [](const Slope& a, const Slope& b) {
    return std::pair(a.outcome == Slope::Outcome::differs, a.gap()) <
           std::pair(b.outcome == Slope::Outcome::differs, b.gap());
  };
  const Slope& worst =
      elementwise ? *std::max_element(slopes.begin(), slopes.end(), is_milder) : slopes.back();
  GradcheckResult result{.verdict = Verdict::fail,
                         .input = input.position,
                         .index = input.sizes,
                         .claimed = worst.claimed,
                         .numerical = worst.numerical,
                         .numerical_error = worst.error};
  auto rest = static_cast<int64_t>(worst.element - first);
  for (size_t d = input.sizes.size(); d-- > 0; rest /= input.sizes[d])
    result.index[d] = rest % input.sizes[d];
  result.message = concat({"by ", input.name, " is wrong at ", result.index, ": it is ",
                           digits(worst.claimed), ", and finite differences give ", digits(worst.numerical),
                           " +- ", digits(worst.error, 1), ". ", kind_of_error(slopes, worst, elementwise)});
  return result;
}

GradcheckResult inconclusive(std::string_view reason) {
  return {.verdict = Verdict::inconclusive, .message = concat({"could not be checked: ", reason})};
}

}  // namespace

double Normals::next() {
  state_ += 2 * split_mix_step;
  return normal_from(split_mix(state_ - split_mix_step), split_mix(state_));
}

GradcheckResult compare_with_differences(const ScalarProblem& problem, const GradcheckOptions& options) {
  const Differences differences(problem, options);
  if (!std::isfinite(differences.centre()))
    return inconclusive("the function is not finite at these inputs.");
  if (!differences.is_repeatable()) {
    return inconclusive(
        "the function gives different results for the same inputs; call manual_seed inside it if it is "
        "random.");
  }
  Normals normals(split_mix(options.seed + 1));
  size_t first = 0, kinks = 0, agreeing = 0;
  std::string unclear;
  for (const ScalarProblem::Input& input : problem.inputs) {
    const int64_t count = count_elements(input.sizes);
    const bool elementwise = count <= std::max<int64_t>(options.elementwise_up_to, 1);
    const std::vector<Slope> slopes = measure(differences, first, count, elementwise, normals);
    if (count_of(slopes, Slope::Outcome::differs) > 0) return failure(input, first, slopes, elementwise);
    if (count_of(slopes, Slope::Outcome::unclear) > 0) unclear = input.name;
    const size_t at_kinks = count_of(slopes, Slope::Outcome::kink);
    if (!elementwise && at_kinks == slopes.size()) unclear = input.name;
    kinks += at_kinks;
    agreeing += count_of(slopes, Slope::Outcome::agrees);
    first += count;
  }
  if (!unclear.empty() || (agreeing == 0 && kinks > 0)) {
    return inconclusive(
        concat({"finite differences by ", unclear.empty() ? "the inputs" : unclear.c_str(),
                " do not settle; the function jumps, has kinks or rounds too much near these inputs."}));
  }
  return {.message = concat({"agrees with finite differences",
                             kinks > 0 ? concat({", except at ", kinks, " kinks."}) : "."})};
}

}  // namespace gradsan::detail
