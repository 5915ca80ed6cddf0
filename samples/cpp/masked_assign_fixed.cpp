// `where` makes a new tensor, so the leaf keeps its values.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

int main() {
  const Tensor rates = randn({8}).requires_grad_().named("rates");
  Sgd optimizer({rates}, {.lr = 0.1});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor positive = where(rates < 0.1, 0.1, rates);
    const Tensor loss = mean(positive - log(positive));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
