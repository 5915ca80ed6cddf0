#include "analyzers/check/fused_rounding.hpp"

#include "analyzers/check/op_traits.hpp"
#include "analyzers/check/statistics.hpp"
#include "gradsan/ops.hpp"
#include "gradsan/reductions.hpp"

namespace gradsan::check {
namespace {

double largest(const Tensor& x) {
  return x.defined() && x.numel() > 0 ? finite_part(max(abs(x.detach())).item()) : 0;
}

}  // namespace

double cancelled_gain(std::string_view name, const std::vector<Tensor>& operands,
                      const std::vector<Tensor>& results) {
  if (normalizes(name) && results.size() >= 3) {
    const double weight = operands.size() > 1 ? largest(operands[1]) : 1;
    return largest(results[2]) * std::max(weight, 1.0);
  }
  // It subtracts logarithms as large as the loss, and its gradient is averaged over all frames and classes.
  if (name == "_ctc_loss")
    return largest(results[0]) * static_cast<double>(operands[0].size(0) * operands[0].size(2));
  return saturates(name) ? 1 : 0;
}

double normaliser_drift(std::int64_t length, double roundoff) {
  const auto terms = static_cast<double>(length);
  // Short types sum in float32.
  return length < 256 ? 0 : std::min(roundoff, 0x1p-24) * std::max(std::sqrt(terms) / 8, terms / 512);
}

Tensor distances_by_products(const Tensor& a, const Tensor& b,
                             const std::function<Tensor(const Tensor&)>& shake) {
  const auto squares = [&](const Tensor& x) { return shake(sum(x * x, {-1}, true)); };
  const Tensor squared =
      squares(a) + squares(b).transpose(-2, -1) - 2 * shake(matmul(a, b.transpose(-2, -1)));
  const Tensor lost = squared <= 0;
  return masked_fill(sqrt(masked_fill(squared, lost, 1)), lost, 0);
}

}  // namespace gradsan::check
