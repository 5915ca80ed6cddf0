// Turns the recorder's measurements of a forward that cannot be replayed into a verdict.
#include <fmt/format.h>

#include <algorithm>

#include "analyzers/check/checks.hpp"
#include "analyzers/check/describe.hpp"
#include "analyzers/check/op_traits.hpp"

namespace gradsan::check {
namespace {

constexpr double useful = 0.02;  // a slope that is less certain than this verifies nothing

struct Slope {
  const trace::FunctionProbe* probe = nullptr;
  double value = NAN;
  double error = INFINITY;
  double nearest = INFINITY;  // the least distance of any step's slope from the claimed one
  bool flat = false;          // the smallest steps moved nothing
};

// The central difference at the two neighbouring steps that agree best. Its error counts their distance, the
// rounding, and the difference between the two sides, which a kink leaves at every step.
Slope estimate(const trace::FunctionProbe& probe) {
  struct Pair {
    double step, slope, middle;
  };
  std::vector<Pair> pairs;
  for (std::size_t i = 0; i + 1 < std::min(probe.steps.size(), probe.values.size()); i += 2) {
    const double width = probe.steps[i] - probe.steps[i + 1];
    const Pair pair{std::abs(width) / 2, (probe.values[i] - probe.values[i + 1]) / width,
                    (probe.values[i] + probe.values[i + 1]) / 2};
    if (std::isfinite(pair.slope)) pairs.push_back(pair);
  }
  std::ranges::sort(pairs, std::greater(), &Pair::step);
  Slope best{&probe};
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    best.nearest = std::min(best.nearest, std::abs(pairs[i].slope - probe.claimed));
    if (i == 0) continue;
    const Pair& wide = pairs[i - 1];
    const Pair& narrow = pairs[i];
    const double rounding = 2 * roundoff(probe.dtype) * probe.magnitude;
    const double bend = std::abs(wide.middle - narrow.middle) / (wide.step - narrow.step);
    // A smooth bend shrinks with the step, which the next pair shows.
    const double kink = i + 1 < pairs.size()
                            ? std::min(bend, (std::abs(narrow.middle - pairs[i + 1].middle) + rounding) /
                                                 (narrow.step - pairs[i + 1].step))
                            : bend;
    const double error = std::abs(wide.slope - narrow.slope) + rounding / narrow.step + kink;
    if (error < best.error) {
      best.value = narrow.slope;
      best.error = error;
    }
  }
  best.flat = pairs.size() >= 2 && pairs.back().slope == 0;
  return best;
}

struct Judged {
  Verdict verdict = Verdict::inconclusive;
  const Slope* worst = nullptr;
  bool straight_through = false;
};

Judged judge_input(const std::vector<Slope>& slopes, double roundoff) {
  const auto scale_of = [&](bool elementwise) {
    double largest = 0;
    for (const Slope& slope : slopes) {
      if ((slope.probe->element >= 0) != elementwise || !std::isfinite(slope.value)) continue;
      largest = std::max({largest, std::abs(slope.probe->claimed), std::abs(slope.value)});
    }
    return largest;
  };
  const std::array<double, 2> scales{scale_of(false), scale_of(true)};
  Judged result;
  std::size_t agreed = 0;
  std::size_t unclear = 0;
  std::size_t flat = 0;
  double gravest = 0;
  for (const Slope& slope : slopes) {
    const bool elementwise = slope.probe->element >= 0;
    const double scale = scales[elementwise ? 1 : 0];
    const double gap = std::abs(slope.value - slope.probe->claimed);
    const double allowed = 2 * slope.error + 2 * base_tolerance(roundoff) * scale;
    flat += slope.flat ? 1 : 0;
    if (gap > 4 * allowed && slope.nearest > gap / 4) {
      const double gravity = gap / scale + (elementwise ? 1 : 0);
      if (gravity > std::exchange(gravest, std::max(gravest, gravity))) result.worst = &slope;
    } else if (gap <= allowed) {
      agreed += slope.error <= useful * scale || scale == 0 ? 1 : 0;
    } else if (std::isfinite(gap)) {
      ++unclear;
    }
  }
  result.straight_through = flat == slopes.size() && scales[0] + scales[1] > 0 && agreed < slopes.size();
  if (result.worst != nullptr) result.verdict = Verdict::fail;
  if (result.worst == nullptr && agreed > 0 && unclear == 0) result.verdict = Verdict::pass;
  return result;
}

std::string fault_in_slopes(const std::vector<Slope>& slopes, const Slope& worst) {
  const double factor = worst.probe->claimed / worst.value;
  const bool constant = slopes.size() > 1 && std::ranges::all_of(slopes, [&](const Slope& slope) {
                          const double rest = std::abs(slope.probe->claimed - factor * slope.value);
                          return rest <= 4 * slope.error + std::abs(slope.value * (factor - 1)) / 100;
                        });
  return constant && std::isfinite(factor) ? fault_by_factor(factor) : "disagrees with finite differences";
}

void report(const Setting& setting, const Step& step, const std::vector<Slope>& slopes, const Slope& worst) {
  const std::size_t input = worst.probe->input;
  Finding finding = blame(setting, step, "the gradient of " + name_of_input(setting, step, input),
                          fault_in_slopes(slopes, worst));
  std::string place = "Along a random direction";
  if (worst.probe->element >= 0) {
    const std::vector<std::int64_t>& sizes = setting.tables.layouts[step.in[input].ref.layout].sizes;
    std::vector<std::int64_t> indices(sizes.size());
    std::int64_t rest = worst.probe->element;
    for (std::size_t dim = sizes.size(); dim > 0 && sizes[dim - 1] > 0; --dim) {
      indices[dim - 1] = rest % sizes[dim - 1];
      rest /= sizes[dim - 1];
    }
    place = sizes.empty() ? "For this scalar"
                          : fmt::format("At the worst element, [{}] in the shape [{}]",
                                        fmt::join(indices, ", "), fmt::join(sizes, ", "));
  }
  finding.details.push_back(fmt::format("{}, backward gave {:.6g} and finite differences give {:.6g}.", place,
                                        worst.probe->claimed, worst.value));
  for (const Slope& slope : slopes) {
    if (std::isfinite(slope.value + slope.probe->claimed))
      finding.samples.push_back({slope.probe->claimed, slope.value});
  }
  add_provenance(finding, setting, step);
  const std::vector<TensorRef> leaves = leaves_behind(step.in[input]);
  finding.parameters = setting.ledger.names_of(leaves);
  setting.ledger.downgrade(leaves, Verdict::fail);
  setting.ledger.mismatch(setting.pass, step, std::move(finding));
}

}  // namespace

Verdict judge_probes(const Setting& setting, const Step& step, const std::string& reason) {
  const auto undecided = [&](const std::string& why) {
    setting.ledger.unchecked(setting.pass, &step, why.empty() ? reason : reason + ", and " + why);
    return Verdict::inconclusive;
  };
  const auto found = setting.pass.probes.find(step.id);
  if (found == setting.pass.probes.end()) return undecided("");
  double coarsest = step.body ? step.body->saved_roundoff : 0;
  for (const TensorRef& out : step.out)
    coarsest = std::max(coarsest, roundoff(setting.tables.layouts[out.layout].dtype));
  std::map<std::size_t, std::vector<Slope>> by_input;
  for (const trace::FunctionProbe& probe : found->second) {
    if (!probe.failed.empty()) return undecided("the probe has no answer: " + probe.failed);
    if (probe.input >= step.in.size()) continue;
    coarsest = std::max({coarsest, roundoff(probe.dtype),
                         roundoff(setting.tables.layouts[step.in[probe.input].ref.layout].dtype)});
    if (!(probe.control <= 50 * base_tolerance(coarsest)))
      return undecided("its forward gives other values when run again");
    by_input[probe.input].push_back(estimate(probe));
  }
  bool sure = !by_input.empty();
  std::vector<std::pair<const std::vector<Slope>*, const Slope*>> wrong;
  for (const auto& [input, slopes] : by_input) {
    const Judged judged = judge_input(slopes, coarsest);
    if (judged.straight_through) {
      setting.ledger.mismatch(setting.pass, step, straight_through_note(setting, step, input));
      return Verdict::pass;
    }
    if (judged.verdict == Verdict::fail) wrong.emplace_back(&slopes, judged.worst);
    sure &= judged.verdict == Verdict::pass;
  }
  if (wrong.empty()) return sure ? Verdict::pass : undecided("the probe's finite differences do not settle");
  if (!setting.pass.doubt.empty()) return undecided(setting.pass.doubt);
  // The gradient of a sample is right on average, and not for the draws of one run.
  const trace::Def& def = setting.tables.defs[step.def];
  if (def.random || (step.body && step.body->samples))
    return undecided("a sampler's gradient is not that of one draw");
  // For PyTorch's own ops, a point near a singularity is far likelier than a wrong formula.
  if (!step.body && def.name.find("::") == std::string::npos) {
    return undecided("the probe disagrees with its gradient, as happens near a singular point");
  }
  report(setting, step, *wrong[0].first, *wrong[0].second);
  return Verdict::fail;
}

}  // namespace gradsan::check
