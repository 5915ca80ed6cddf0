// `reshape` follows the strides of the crop.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

int main() {
  const Tensor weight = (0.3 * randn({1, 16})).requires_grad_().named("weight");
  Sgd optimizer({weight}, {.lr = 0.05});
  const Tensor images = randn({32, 8, 8}), wanted = randn({32, 1});

  Tensor corners = images.index({Slice{}, Slice{0, 4}, Slice{0, 4}});
  corners = corners.reshape({32, 16});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor loss = mean(square(linear(corners, weight) - wanted));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
