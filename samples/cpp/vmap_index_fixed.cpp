// Under `vmap` the function sees one row, and one index picks from it.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

Tensor area(const Tensor& sides) { return sides[0] * sides[1]; }

int main() {
  const Tensor boxes = rand({5, 2}).requires_grad_().named("boxes");
  Sgd optimizer({boxes}, {.lr = 0.1});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor loss = mean(square(vmap(area)(boxes) - 1));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
