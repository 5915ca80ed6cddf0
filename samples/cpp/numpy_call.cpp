// The activation is computed on plain numbers, as NumPy would in Python, so the encoder never learns.
#include <cmath>
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

Tensor wave(const Tensor& z) {
  std::vector<double> values = z.to_vector();  // expect: graph-break
  for (double& value : values) value = std::sin(value);
  return tensor(values, z.sizes());
}

int main() {
  const Tensor encoder = (0.3 * randn({8, 4})).requires_grad_().named("encoder");
  const Tensor head = (0.3 * randn({1, 8})).requires_grad_().named("head");
  Sgd optimizer({encoder, head}, {.lr = 0.1});
  const Tensor x = randn({32, 4}), wanted = randn({32, 1});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor loss = mean(square(linear(wave(linear(x, encoder)), head) - wanted));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
