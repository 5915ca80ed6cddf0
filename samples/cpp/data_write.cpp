// A write through `data()` hides from the version check, and backward reads the wrong values.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

int main() {
  const Tensor weight = (2 * randn({1, 4})).requires_grad_().named("weight");
  Sgd optimizer({weight}, {.lr = 0.5});
  const Tensor x = randn({32, 4}), wanted = rand({32, 1});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    Tensor chance = sigmoid(linear(x, weight));
    chance.data().clamp_(0.2, 0.8);  // expect: saved-tensor-corrupted
    const Tensor loss = mean(square(chance - wanted));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
