// A scatter plot of the recorded gradient against the numerical one. A right gradient lies on the diagonal.
#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "viz/page/parts.hpp"
#include "viz/wording.hpp"

namespace gradsan::viz {
namespace {

// In the units of the picture's view box.
constexpr double left = 72;
constexpr double right = 404;
constexpr double top = 10;
constexpr double bottom = 236;

constexpr double visible_difference = 0.01;  // of the axis: where a point leaves the line to the eye
constexpr double largest_plotted = 1e300;    // leaves room to subtract

// A range that holds zero and ends at round numbers.
struct Axis {
  double step = 1;
  int first = 0;  // in steps
  int last = 1;

  template <class Value>
  Axis(std::span<const GradientSample> samples, std::initializer_list<Value> values) {
    double low = 0;
    double high = 0;
    for (const GradientSample& sample : samples) {
      for (const Value value : values) {
        low = std::min(low, value(sample));
        high = std::max(high, value(sample));
      }
    }
    if (high - low < 1 / largest_plotted) return;
    const double rough = (high - low) / 5;
    const double power = std::pow(10.0, std::floor(std::log10(rough)));
    step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    first = static_cast<int>(std::floor(low / step));
    last = static_cast<int>(std::ceil(high / step));
  }

  double share(double value) const { return (value / step - first) / (last - first); }
};

double recorded(const GradientSample& sample) { return sample.recorded; }
double numerical(const GradientSample& sample) { return sample.numerical; }
double difference(const GradientSample& sample) { return sample.recorded - sample.numerical; }

struct Plot {
  std::span<const GradientSample> samples;
  Axis across;
  Axis up;
  double (*height)(const GradientSample&);
  std::string_view height_name;

  double x(double value) const { return left + across.share(value) * (right - left); }
  double y(double value) const { return bottom - up.share(value) * (bottom - top); }

  bool differs(const GradientSample& sample) const {
    return std::abs(difference(sample)) >= visible_difference * up.step * (up.last - up.first);
  }

  std::string grid() const {
    std::string out;
    for (int tick = across.first; tick <= across.last; ++tick) {
      out += fmt::format(
          R"(<path class="grid" d="M{0:.1f} {1}V{2}"/><text x="{0:.1f}" y="{2}" dy="15" text-anchor="middle">{3:.3g}</text>)",
          x(tick * across.step), top, bottom, tick * across.step);
    }
    for (int tick = up.first; tick <= up.last; ++tick) {
      out += fmt::format(
          R"(<path class="grid" d="M{1} {0:.1f}H{2}"/><text x="{1}" y="{0:.1f}" dx="-6" dy="4" text-anchor="end">{3:.3g}</text>)",
          y(tick * up.step), left, right, tick * up.step);
    }
    const auto right_gradient = [&](int tick) { return y(height({tick * across.step, tick * across.step})); };
    return out + fmt::format(R"(<path class="diagonal" d="M{} {:.1f}L{} {:.1f}"/>)", left,
                             right_gradient(across.first), right, right_gradient(across.last));
  }

  std::string point(const GradientSample& sample) const {
    const std::string title =
        fmt::format("<title>recorded {:.6g}, numerical {:.6g}</title>", sample.recorded, sample.numerical);
    if (differs(sample)) {
      return fmt::format(R"(<path class="differs" d="M{:.1f} {:.1f}l6 6m0 -6l-6 6">{}</path>)",
                         x(sample.numerical) - 3, y(height(sample)) - 3, title);
    }
    return fmt::format(R"(<circle class="agrees" cx="{:.1f}" cy="{:.1f}" r="2.5">{}</circle>)",
                       x(sample.numerical), y(height(sample)), title);
  }

  std::string figure(std::string_view caption) const {
    std::string points;
    for (const GradientSample& sample : samples) points += point(sample);
    return fmt::format(
        R"(<figure><svg class="plot" viewBox="0 0 430 276" role="img" aria-label="{0} against numerical gradient">{1}{2})"
        R"(<text x="{3}" y="271" text-anchor="middle">numerical gradient</text>)"
        R"svg(<text transform="translate(12 {4}) rotate(-90)" text-anchor="middle">{0}</text></svg>)svg"
        "<figcaption>{5}</figcaption></figure>",
        height_name, grid(), points, (left + right) / 2, (top + bottom) / 2, caption);
  }
};

}  // namespace

std::string plot_html(std::span<const GradientSample> samples) {
  std::vector<GradientSample> finite;
  for (const GradientSample& sample : samples) {
    if (std::abs(sample.recorded) < largest_plotted && std::abs(sample.numerical) < largest_plotted)
      finite.push_back(sample);
  }
  if (finite.empty()) return "";
  const Axis both(finite, {&recorded, &numerical});
  const Plot plot{finite, both, both, recorded, "recorded gradient"};
  std::string out = plot.figure(counted(finite.size(), "sample") +
                                ". A right gradient lies on the dashed line; crosses are visibly off it.");
  if (std::ranges::none_of(finite, [&](const GradientSample& sample) { return plot.differs(sample); })) {
    out += Plot{finite, both, Axis(finite, {&difference}), difference, "recorded − numerical"}.figure(
        "The error is too small to see above, so this is the difference alone.");
  }
  return out;
}

}  // namespace gradsan::viz
