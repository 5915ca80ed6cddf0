// The clamp makes a new tensor, so backward finds what `sigmoid` saved.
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
    chance = clamp(chance, 0.2, 0.8);
    const Tensor loss = mean(square(chance - wanted));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
