// Trains a small transformer to reverse sequences of digits.
#include <cmath>
#include <gradsan/gradsan.hpp>
#include <iostream>

using namespace gradsan;

constexpr std::int64_t digits = 10, length = 6, width = 32, heads = 4;

struct Parameters {
  Tensor add(const std::string& name, const Tensor& values) {
    return all.emplace_back(values.requires_grad_().named(name));
  }
  Tensor matrix(const std::string& name, std::int64_t rows, std::int64_t columns) {
    return add(name, randn({rows, columns}) / std::sqrt(columns));
  }
  std::vector<Tensor> all;
};

struct Block {
  Block(Parameters& parameters, const std::string& name)
      : name(name),
        qkv(parameters.matrix(name + ".attention.qkv", 3 * width, width)),
        mix(parameters.matrix(name + ".attention.mix", width, width)),
        up(parameters.matrix(name + ".mlp.up", 2 * width, width)),
        down(parameters.matrix(name + ".mlp.down", width, 2 * width)) {}

  Tensor attention(const Tensor& x) const {
    const ModuleScope scope("attention", "Attention");
    const Tensor by_head =
        linear(x, qkv).view({-1, length, 3, heads, width / heads}).permute({2, 0, 3, 1, 4});
    const std::vector<Tensor> parts = by_head.unbind();
    const Tensor attended = scaled_dot_product_attention(parts[0], parts[1], parts[2]);
    return linear(attended.transpose(1, 2).reshape(x.sizes()), mix);
  }

  Tensor mlp(const Tensor& x) const {
    const ModuleScope scope("mlp", "Mlp");
    return linear(gelu(linear(x, up)), down);
  }

  Tensor operator()(Tensor x) const {
    const ModuleScope scope(name, "Block");
    x = x + attention(layer_norm(x, {width}));
    return x + mlp(layer_norm(x, {width}));
  }

  std::string name;
  Tensor qkv, mix, up, down;
};

int main() {
  Parameters parameters;
  const Tensor tokens = parameters.matrix("tokens", digits, width),
               positions = parameters.matrix("positions", length, width);
  const Block first(parameters, "block0"), second(parameters, "block1");
  const Tensor head = parameters.matrix("head", digits, width);
  const auto model = [&](const Tensor& x) {
    return linear(layer_norm(second(first(embedding(tokens, x) + positions)), {width}), head);
  };
  Adam optimizer(parameters.all, {.lr = 0.005});

  for (int step = 1; step <= 100; ++step) {
    const Tensor x = randint(0, digits, {32, length});
    optimizer.zero_grad();
    const Tensor loss = cross_entropy(model(x).flatten(0, 1), flip(x, {1}).flatten());
    loss.backward();
    optimizer.step();
    if (step % 20 == 0) std::cout << "step " << step << ": loss " << loss.item() << '\n';
  }

  const NoGrad no_grad;
  const Tensor x = randint(0, digits, {256, length});
  std::cout << "accuracy " << mean((argmax(model(x), 2) == flip(x, {1})).to(DType::float64)).item() << '\n';
}
