// Small programs in one executable, which runs the one that its argument names.
#pragma once

#include "gradsan/gradsan.hpp"

namespace gradsan::test {

struct Scenario {
  Scenario(const char* name, void (*run)());
};

/// A two-layer model with its data.
struct Model {
  Tensor hidden() const { return tanh(linear(x, first)); }
  Tensor loss(const Tensor& features) const { return mean(square(linear(features, second) - wanted)); }

  Tensor first = (0.5 * randn({6, 4})).requires_grad_().named("first");
  Tensor second = (0.5 * randn({1, 6})).requires_grad_().named("second");
  Tensor x = randn({8, 4}), wanted = randn({8, 1});
};

/// The square, as a kernel on raw memory whose backward multiplies by `slope`.
template <class T>
Function raw_square(double slope, CallSite where = {}) {
  const auto forward = [](Context& context, TensorList inputs) {
    context.save_for_backward(inputs);
    const Tensor x = inputs[0].contiguous();
    Tensor y = empty_like(x);
    const T* in = x.data_ptr<const T>();
    T* out = y.data_ptr<T>();
    for (std::int64_t i = 0; i < x.numel(); ++i) out[i] = in[i] * in[i];
    return y;
  };
  const auto backward = [slope](Context& context, TensorList g) { return slope * context.saved(0) * g[0]; };
  return {"RawSquare", {forward, where}, {backward, where}};
}

/// Ordinary steps on the loss that `compute` returns.
inline void train(const std::function<Tensor(const Model&)>& compute, int steps = 4) {
  const Model model;
  Sgd optimizer({model.first, model.second}, {.lr = 0.1});
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    compute(model).backward();
    optimizer.step();
  }
}

}  // namespace gradsan::test
