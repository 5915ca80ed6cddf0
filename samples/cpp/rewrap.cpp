// Wrapping features in a new leaf cuts the graph, so the encoder never learns.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

int main() {
  const Tensor encoder = (0.3 * randn({8, 4})).requires_grad_().named("encoder");
  const Tensor head = (0.3 * randn({1, 8})).requires_grad_().named("head");
  Sgd optimizer({encoder, head}, {.lr = 0.1});
  const Tensor x = randn({32, 4}), wanted = randn({32, 1});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    Tensor features = tanh(linear(x, encoder));
    features = features.data().requires_grad_();  // expect: graph-break
    const Tensor loss = mean(square(linear(features, head) - wanted));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
