// Reductions that count, and have no derivative.
#include "engine/ops/compose.hpp"

namespace gradsan {
using namespace detail;
namespace {

// Unlike in other reductions, an empty list names no dimension here. None names all.
Tensor count_true(const Tensor& mask, const Value& dims, bool keepdim) {
  return !dims.is_none() && dims.ints().empty() ? mask : sum(mask, dims.ints(), keepdim);
}

const Op any_op({
    .schema = "any.default|dim|dims(Tensor self, int[]? dim=None, bool keepdim=False)",
    .forward = [](Args a) { return count_true(a[0].tensor() != 0, a[1], a[2].flag()) != 0; },
    .samples = "b(2,3); f(2,3) 1 True; b(2,3) []",
});

const Op all_op({
    .schema = "all.default|dim|dims(Tensor self, int[]? dim=None, bool keepdim=False)",
    .forward = [](Args a) { return count_true(a[0].tensor() == 0, a[1], a[2].flag()) == 0; },
    .samples = "b(2,3); f(2,3) [0,1] True",
});

const Op is_all_true_op({.schema = "_is_all_true(Tensor self)",
                         .composite = [](Args a) { return all(a[0].tensor()); },
                         .samples = "b(2,3)"});

const Op count_nonzero_op({
    .schema = "count_nonzero.default|dim_IntList(Tensor self, int[]? dim=None)",
    .forward = [](Args a) { return sum(a[0].tensor() != 0, a[1].ints()); },
    .samples = "b(2,3) [1]",
});

const Op bincount_op({
    .schema = "bincount(Tensor self, Tensor? weights=None, int minlength=0)",
    .forward =
        [](Args a) {
          const Tensor& bins = index_tensor(with_rank(a[0].tensor(), 1, "the input"), "the input");
          const Tensor& weights = a[1].tensor();
          require(a[2].integer() >= 0, "minlength is negative: ", a[2]);
          const int64_t used = bins.numel() == 0 ? 0 : checked_add(max(bins).item<int64_t>(), 1);
          const Tensor counted =
              weights.defined() ? weights.to(floating_type(weights.dtype())) : ones_like(bins);
          return index_spread(with_sizes(counted, bins.sizes(), "the weights"), 0, bins,
                              std::max(used, a[2].integer()));
        },
    .constant_results = 1,
    .samples = "i4(6) None 5; i3(4) f(4) 3",
});

Tensor histc_forward(Args a) {
  const Tensor x = dense(a[0].tensor(), DType::float64);
  const int64_t bins = a[1].integer();
  double low = a[2].real(), high = a[3].real();
  if (low == high && x.numel() > 0) {
    low = min(x).item();
    high = max(x).item();
  }
  if (low == high) {
    low -= 1;
    high += 1;
  }
  require(bins > 0, "the number of bins must be positive, but is ", bins);
  require(low < high && std::isfinite(high - low), "the range from ", low, " to ", high,
          " is empty or not finite");
  const Tensor counts = zeroed({bins}, DType::int64);
  int64_t* out = elements<int64_t>(counts);
  const auto last = static_cast<double>(bins - 1);
  for (const double value : List<double>(elements<const double>(x), x.numel())) {
    if (value >= low && value <= high)
      ++out[static_cast<int64_t>(std::min(last, (value - low) * (last + 1) / (high - low)))];
  }
  return dense(counts, a[0].tensor().dtype());
}

const Op histc_op({
    .schema = "histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0)",
    .forward = histc_forward,
    .constant_results = 1,
    .samples = "f(2,4) 3; f(8) 4 -1 1",
});

Value all_if_empty(IntList dims) { return dims.empty() ? Value() : Value(dims); }

}  // namespace

Tensor all(const Tensor& x, IntList dims, bool keepdim, CallSite where) {
  return all_op({x, all_if_empty(dims), keepdim}, where);
}
Tensor any(const Tensor& x, IntList dims, bool keepdim, CallSite where) {
  return any_op({x, all_if_empty(dims), keepdim}, where);
}
Tensor bincount(const Tensor& x, const Tensor& weights, int64_t minlength, CallSite where) {
  return bincount_op({x, weights, minlength}, where);
}
Tensor histc(const Tensor& x, int64_t bins, double low, double high, CallSite where) {
  return histc_op({x, bins, low, high}, where);
}

}  // namespace gradsan
