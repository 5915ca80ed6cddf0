// Checks derivatives against finite differences, for tests.
#pragma once

#include <span>

#include "gradsan/tensor.hpp"

namespace gradsan {

struct GradcheckOptions {
  int order = 1;            ///< 2 checks the derivative of the gradient as well.
  double tolerance = 1e-6;  ///< Relative. The estimated error of the differences is allowed on top of it.
  /// Inputs up to this size are checked element by element, and larger ones along random directions.
  std::int64_t elementwise_up_to = 256;
  std::uint64_t seed = 0;
};

/// True if the derivatives agree. Printing it gives `message`.
struct GradcheckResult {
  enum class Verdict : std::uint8_t { pass, fail, inconclusive };

  Verdict verdict = Verdict::pass;
  std::string message;

  // For a failure: the element that is furthest off.
  int order = 0;
  std::size_t input = 0;
  std::vector<std::int64_t> index;
  double claimed = 0;
  double numerical = 0;
  double numerical_error = 0;

  explicit operator bool() const { return verdict == Verdict::pass; }
};

std::ostream& operator<<(std::ostream& out, const GradcheckResult& result);

/// Any callable that takes a TensorList or one to three tensors, and returns a Tensor or a
/// std::vector<Tensor>.
struct TensorFunction {
  template <class F>
    requires(!std::is_same_v<F, TensorFunction>)
  TensorFunction(F f) {
    if constexpr (std::is_invocable_v<F&, TensorList>) {
      call = [f = std::move(f)](TensorList inputs) mutable { return std::vector<Tensor>{f(inputs)}; };
    } else if constexpr (std::is_invocable_v<F&, const Tensor&>) {
      call = [f = std::move(f)](TensorList inputs) mutable { return std::vector<Tensor>{f(inputs[0])}; };
      arity = 1;
    } else if constexpr (std::is_invocable_v<F&, const Tensor&, const Tensor&>) {
      call = [f = std::move(f)](TensorList inputs) mutable {
        return std::vector<Tensor>{f(inputs[0], inputs[1])};
      };
      arity = 2;
    } else {
      call = [f = std::move(f)](TensorList inputs) mutable {
        return std::vector<Tensor>{f(inputs[0], inputs[1], inputs[2])};
      };
      arity = 3;
    }
  }

  std::function<std::vector<Tensor>(TensorList)> call;
  std::optional<std::size_t> arity;
};

/// Checks the gradients of `f` by the inputs that require grad, or by all floating ones if none does. `f`
/// gets float64 copies of those, so the inputs and their `grad()` stay as they are.
GradcheckResult gradcheck(const TensorFunction& f, TensorList inputs, const GradcheckOptions& options = {},
                          CallSite where = {});

/// Checks code that uses no tensors: `gradient(x, out)` claims to put the gradient of `f` at `x` into `out`,
/// which starts as zeros. Only the first order can be checked.
GradcheckResult gradcheck(const std::function<double(std::span<double> x)>& f,
                          const std::function<void(std::span<double> x, std::span<double> out)>& gradient,
                          List<double> at, const GradcheckOptions& options = {}, CallSite where = {});

}  // namespace gradsan
