// A scatter plot of the recorded gradient against finite differences. A right gradient lies on the diagonal.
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

constexpr double visible_difference = 0.01;  // of the axis: where a point leaves the diagonal to the eye
constexpr double largest_plotted = 1e300;    // leaves room to subtract

// Both axes have the same range, which ends at round numbers and holds zero.
struct Axis {
  double step = 1;
  int first = 0;  // in steps
  int last = 1;

  explicit Axis(std::span<const GradientSample> samples) {
    double low = 0;
    double high = 0;
    for (const GradientSample& sample : samples) {
      low = std::min({low, sample.recorded, sample.numerical});
      high = std::max({high, sample.recorded, sample.numerical});
    }
    if (high - low < 1 / largest_plotted) return;
    const double rough = (high - low) / 4;
    const double power = std::pow(10.0, std::floor(std::log10(rough)));
    step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
    first = static_cast<int>(std::floor(low / step));
    last = static_cast<int>(std::ceil(high / step));
  }

  double share(double value) const { return (value / step - first) / (last - first); }
  double x(double value) const { return left + share(value) * (right - left); }
  double y(double value) const { return bottom - share(value) * (bottom - top); }
};

std::string grid(const Axis& axis) {
  std::string out;
  for (int tick = axis.first; tick <= axis.last; ++tick) {
    const double value = tick * axis.step;
    out += fmt::format(R"(<path class="grid" d="M{0:.1f} {2}V{3}M{4} {1:.1f}H{5}"/>)"
                       R"(<text x="{0:.1f}" y="{3}" dy="15" text-anchor="middle">{6:.3g}</text>)"
                       R"(<text x="{4}" y="{1:.1f}" dx="-6" dy="4" text-anchor="end">{6:.3g}</text>)",
                       axis.x(value), axis.y(value), top, bottom, left, right, value);
  }
  return out + fmt::format(R"(<path class="diagonal" d="M{} {}L{} {}"/>)", left, bottom, right, top);
}

std::string point(const Axis& axis, const GradientSample& sample) {
  const double x = axis.x(sample.numerical);
  const double y = axis.y(sample.recorded);
  const std::string title =
      fmt::format("<title>recorded {:.6g}, numerical {:.6g}</title>", sample.recorded, sample.numerical);
  if (std::abs(axis.share(sample.recorded) - axis.share(sample.numerical)) < visible_difference) {
    return fmt::format(R"(<circle class="agrees" cx="{:.1f}" cy="{:.1f}" r="2.5">{}</circle>)", x, y, title);
  }
  return fmt::format(R"(<path class="differs" d="M{:.1f} {:.1f}l6 6m0 -6l-6 6">{}</path>)", x - 3, y - 3,
                     title);
}

}  // namespace

std::string plot_html(std::span<const GradientSample> samples) {
  std::vector<GradientSample> finite;
  for (const GradientSample& sample : samples) {
    if (std::abs(sample.recorded) < largest_plotted && std::abs(sample.numerical) < largest_plotted)
      finite.push_back(sample);
  }
  if (finite.empty()) return "";
  const Axis axis(finite);
  std::string out =
      R"(<figure><svg class="plot" viewBox="0 0 430 276" role="img" aria-label="Recorded against numerical gradient">)" +
      grid(axis);
  for (const GradientSample& sample : finite) out += point(axis, sample);
  return out +
         fmt::format(
             R"svg(<text x="{}" y="271" text-anchor="middle">numerical gradient</text>)svg"
             R"svg(<text transform="translate(12 {}) rotate(-90)" text-anchor="middle">recorded gradient</text></svg>)svg"
             "<figcaption>{}. A right gradient lies on the dashed line; crosses are visibly off "
             "it.</figcaption></figure>",
             (left + right) / 2, (top + bottom) / 2, counted(finite.size(), "sample"));
}

}  // namespace gradsan::viz
