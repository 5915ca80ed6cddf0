// Trains a small MLP to tell two spirals apart.
#include <cmath>
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

struct Linear {
  Linear(const std::string& name, std::int64_t inputs, std::int64_t outputs)
      : name(name),
        weight((randn({outputs, inputs}) / std::sqrt(inputs)).requires_grad_().named(name + ".weight")),
        bias(zeros({outputs}).requires_grad_().named(name + ".bias")) {}

  Tensor operator()(const Tensor& x) const {
    const ModuleScope scope(name, "Linear");
    return linear(x, weight, bias);
  }

  std::string name;
  Tensor weight, bias;
};

int main() {
  const Tensor labels = remainder(arange(256), 2);
  const Tensor radius = linspace(0.3, 2, 256), angle = 3 * radius + 3.14159 * labels;
  const Tensor points = stack({radius * cos(angle), radius * sin(angle)}, 1);

  const Linear first("first", 2, 32), second("second", 32, 32), head("head", 32, 2);
  const auto model = [&](const Tensor& x) { return head(tanh(second(relu(first(x))))); };
  Adam optimizer({first.weight, first.bias, second.weight, second.bias, head.weight, head.bias},
                 {.lr = 0.02});

  for (int step = 1; step <= 100; ++step) {
    optimizer.zero_grad();
    const Tensor loss = cross_entropy(model(points), labels);
    loss.backward();
    optimizer.step();
    if (step % 20 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }

  const NoGrad no_grad;
  std::cout << "accuracy " << mean((argmax(model(points), 1) == labels).to(DType::float64)).item() << '\n';
}
