// The engine's side of bench_engine_models.py. Reads model names, one a line, runs one forward and backward
// pass for each, and prints: wall seconds, CPU seconds, parameters, loss, norm of the gradient.
#include <chrono>
#include <cmath>
#include <cstdio>
#include <ctime>
#include <iostream>
#include <map>

#include "gradsan/gradsan.hpp"

using namespace gradsan;

namespace {

struct Model {
  std::vector<Tensor> parameters;
  std::function<Tensor()> loss;

  Tensor add(IntList sizes);
};

// Numbers that look random and that the Python side can make too.
Tensor pattern(IntList sizes, double seed) {
  const Tensor position = arange(empty(sizes).numel()).to(DType::float64);
  return sin(remainder(position * position, 10007) + seed).view(sizes);
}

Tensor Model::add(IntList sizes) {
  const Tensor values = pattern(sizes, static_cast<double>(parameters.size()));
  const auto fan_in = static_cast<double>(sizes.size() > 1 ? values.numel() / sizes[0] : 1);
  return parameters.emplace_back((values / std::sqrt(fan_in)).requires_grad_());
}

struct Layer {
  Tensor weight, bias;
  Layer(Model& model, IntList sizes) : weight(model.add(sizes)), bias(model.add({sizes[0]})) {}
  Tensor operator()(const Tensor& x) const { return linear(x, weight, bias); }
};

Model mlp() {
  Model model;
  const Layer first(model, {768, 784}), second(model, {512, 768}), head(model, {10, 512});
  const Tensor x = pattern({128, 784}, 0.5), labels = remainder(arange(128), 10);
  model.loss = [=] { return cross_entropy(head(relu(second(relu(first(x))))), labels); };
  return model;
}

Model cnn() {
  Model model;
  const std::int64_t widths[] = {3, 32, 64, 128, 256, 256};
  std::vector<std::pair<Layer, Layer>> stages;
  for (int i = 0; i < 5; ++i) {
    const Layer filter(model, {widths[i + 1], widths[i], 3, 3});
    stages.emplace_back(filter, Layer(model, {widths[i + 1]}));
  }
  const Layer head(model, {10, 256});
  const Tensor images = pattern({16, 3, 32, 32}, 0.5), labels = remainder(arange(16), 10);
  model.loss = [=] {
    Tensor x = images;
    for (const auto& [filter, norm] : stages) {
      x = convolution(x, filter.weight, filter.bias, {.padding = {1}});
      x = relu(batch_norm(x, {}, {}, norm.weight, norm.bias, {.training = true}));
      if (x.size(2) > 4) x = max_pool(x, {2, 2});
    }
    return cross_entropy(head(mean(x, {2, 3})), labels);
  };
  return model;
}

Model transformer() {
  constexpr std::int64_t batch = 8, length = 128, width = 288, heads = 6;
  Model model;
  const Layer norm1(model, {width}), qkv(model, {3 * width, width}), mix(model, {width, width});
  const Layer norm2(model, {width}), up(model, {4 * width, width}), down(model, {width, 4 * width});
  const Tensor x = pattern({batch, length, width}, 0.5), target = pattern({batch, length, width}, 1.5);
  model.loss = [=] {
    const Tensor packed = qkv(layer_norm(x, {width}, norm1.weight, norm1.bias));
    const auto parts = packed.view({batch, length, 3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const Tensor attended = scaled_dot_product_attention(parts[0], parts[1], parts[2], {.causal = true});
    const Tensor y = x + mix(attended.transpose(1, 2).reshape({batch, length, width}));
    return mse_loss(y + down(gelu(up(layer_norm(y, {width}, norm2.weight, norm2.bias)))), target);
  };
  return model;
}

void time_one_pass(const Model& model) {
  for (const Tensor& parameter : model.parameters) parameter.set_grad({});
  const auto start = std::chrono::steady_clock::now();
  const std::clock_t cpu_start = std::clock();
  const Tensor loss = model.loss();
  loss.backward();
  const double cpu = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
  const std::chrono::duration<double> wall = std::chrono::steady_clock::now() - start;
  double count = 0, squares = 0;
  for (const Tensor& parameter : model.parameters) {
    count += static_cast<double>(parameter.numel());
    squares += sum(square(parameter.grad())).item();
  }
  std::printf("%g %g %.0f %.17g %.17g\n", wall.count(), cpu, count, loss.item(), std::sqrt(squares));
  std::fflush(stdout);
}

}  // namespace

int main() {
  const std::map<std::string, Model> models{{"mlp", mlp()}, {"cnn", cnn()}, {"transformer", transformer()}};
  for (std::string name; std::getline(std::cin, name);) time_one_pass(models.at(name));
}
