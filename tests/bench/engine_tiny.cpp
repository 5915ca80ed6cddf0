// Forward plus backward on tiny tensors. The same source builds against the engine and, with WITH_LIBTORCH,
// against libtorch. Prints for each workload its name, microseconds of processor time per op, and a checksum.
#include <cstdio>
#include <cstdlib>
#include <ctime>

#ifdef WITH_LIBTORCH
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/mean.h>
#include <ATen/ops/relu.h>
#include <ATen/ops/sigmoid.h>
#include <ATen/ops/sum.h>
#include <ATen/ops/tanh.h>
using at::Tensor;
static Tensor ramp(std::int64_t count) { return at::linspace(-0.9, 0.8, count, at::kDouble); }
static void clear_grad(const Tensor& x) { x.mutable_grad().reset(); }
#else
#include <gradsan/gradsan.hpp>
using gradsan::Tensor;
static Tensor ramp(std::int64_t count) { return gradsan::linspace(-0.9, 0.8, count); }
static void clear_grad(const Tensor& x) { x.set_grad({}); }
#endif

namespace {

constexpr int layers = 25;

struct Workload {
  const char* name;
  int ops_per_layer;
  Tensor (*layer)(const Tensor& x, const Tensor& weight, const Tensor& bias);
};

constexpr Workload workloads[] = {
    {"elementwise", 4,
     [](const Tensor& x, const Tensor& weight, const Tensor&) { return sigmoid(tanh(x * weight) + x); }},
    {"mlp", 3,
     [](const Tensor& x, const Tensor& weight, const Tensor& bias) {
       return tanh(addmm(bias, x, weight.t()));
     }},
    {"mixed", 6,
     [](const Tensor& x, const Tensor& weight, const Tensor& bias) {
       return (relu(x + bias) * 0.5 - weight.select(0, 1)).view({4, 4});
     }},
};

void measure(const Workload& workload, int passes) {
  const Tensor input = ramp(16).view({4, 4});
  const Tensor weight = ramp(16).view({4, 4}).clone().requires_grad_(), bias = ramp(4).requires_grad_();
  const auto pass = [&] {
    clear_grad(weight);
    clear_grad(bias);
    Tensor x = input;
    for (int i = 0; i < layers; ++i) x = workload.layer(x, weight, bias);
    sum(x).backward();
  };
  pass();
  const std::clock_t start = std::clock();
  for (int i = 0; i < passes; ++i) pass();
  const double microseconds = 1e6 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  std::printf("%s %.4f %.17g\n", workload.name, microseconds / passes / (layers * workload.ops_per_layer + 1),
              sum(weight.grad() * input).item<double>());
}

}  // namespace

int main(int argc, char** argv) {
  const int passes = argc > 1 ? std::atoi(argv[1]) : 1000;
  for (const Workload& workload : workloads) measure(workload, passes);
}
