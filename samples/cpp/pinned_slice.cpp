// A slice of 4 KiB keeps the 32 MiB that it was taken from alive.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

Tensor first_rows(int count) {
  const Tensor table = rand({1 << 18, 16});
  return table.slice(0, 0, count);  // expect: view-pins-storage
}

int main() {
  const Tensor weight = (0.3 * randn({1, 15})).requires_grad_().named("weight");
  Sgd optimizer({weight}, {.lr = 0.05});
  const Tensor rows = first_rows(32);

  for (int step = 0; step < 5; ++step) {
    optimizer.zero_grad();
    const Tensor loss = mean(square(linear(rows.slice(1, 1), weight) - rows.slice(1, 0, 1)));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
