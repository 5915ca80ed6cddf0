// A masked assignment writes to a leaf that requires grad.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

int main() {
  const Tensor rates = randn({8}).requires_grad_().named("rates");
  Sgd optimizer({rates}, {.lr = 0.1});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    rates.index_put_({rates < 0.1}, 0.1);  // expect: leaf-mutation
    const Tensor loss = mean(rates - log(rates));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
