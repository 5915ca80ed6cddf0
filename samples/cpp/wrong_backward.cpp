// A custom backward forgets a term of the product rule. Training still makes progress.
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

Tensor swish_forward(Context& context, TensorList inputs) {
  context.save_for_backward(inputs);
  return inputs[0] * sigmoid(inputs[0]);
}

Tensor swish_backward(Context& context, TensorList gradients) {
  const Tensor x = context.saved(0), gate = sigmoid(x);
  return gradients[0] * gate;
}

int main() {
  const Function swish("Swish", swish_forward, swish_backward);  // expect: gradient-mismatch
  const Tensor encoder = (0.3 * randn({8, 4})).requires_grad_().named("encoder");
  const Tensor head = (0.3 * randn({1, 8})).requires_grad_().named("head");
  Sgd optimizer({encoder, head}, {.lr = 0.1});
  const Tensor x = randn({32, 4}), wanted = randn({32, 1});

  for (int step = 0; step < 3; ++step) {
    optimizer.zero_grad();
    const Tensor loss = mean(square(linear(swish(linear(x, encoder)), head) - wanted));
    loss.backward();
    optimizer.step();
    std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }
}
