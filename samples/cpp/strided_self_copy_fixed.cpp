// The source is cloned before its memory is written.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

int main() {
  const Tensor weight = (0.3 * randn({1, 12})).requires_grad_().named("weight");
  Sgd optimizer({weight}, {.lr = 0.05});
  const Tensor audio = randn({32, 12}), wanted = randn({32, 1});

  // Put a version at double speed into the second half of each clip.
  audio.slice(1, 6).copy_(audio.slice(1, 0, 12, 2).clone());

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor loss = mean(square(linear(audio, weight) - wanted));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
