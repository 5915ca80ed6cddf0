// Backward passes, hooks, custom functions, threads and optimizers.
#include <cmath>
#include <thread>

#include "tests/engine/support.hpp"

using namespace gradsan;
using namespace gradsan::test;

namespace {

std::string line(int number) { return "autograd_test.cpp:" + std::to_string(number); }

Function cube() {
  return {"Cube",
          [](Context& context, TensorList x) {
            context.save_for_backward(x);
            return pow(x[0], 3);
          },
          [](Context& context, TensorList g) { return 3 * square(context.saved(0)) * g[0]; }};
}

}  // namespace

TEST_CASE("backward accumulates, and grad does not") {
  const Tensor x = leaf({1, 2});
  sum(x * x).backward();
  sum(x).backward();
  CHECK(x.grad().to_vector() == Numbers{3, 5});
  CHECK(grad({sum(3 * x)}, {x})[0].to_vector() == Numbers{3, 3});
  CHECK(x.grad().to_vector() == Numbers{3, 5});
}

TEST_CASE("a gradient shares no memory with its seed or with another gradient") {
  const Tensor a = leaf({1, 2}), b = leaf({3, 4}), seed = tensor({1, 1});
  (a + b).backward(seed);
  (a + a + b).backward(seed);
  CHECK(seed.to_vector() == Numbers{1, 1});
  CHECK(a.grad().to_vector() == Numbers{3, 3});
  CHECK(b.grad().to_vector() == Numbers{2, 2});
}

TEST_CASE("gradients exist to any order") {
  const Tensor x = leaf({0.7});
  Tensor derivative = sin(2 * x);
  for (int order = 0; order < 4; ++order) derivative = grad({derivative}, {x}, {}, {.create_graph = true})[0];
  CHECK(derivative.item() == Approx(16 * std::sin(1.4)));
}

TEST_CASE("grad runs only the nodes that lead to its inputs") {
  const Tensor x = leaf({1}), other = leaf({2}), unused = leaf({3});
  const Tensor hidden = x * 2, stale = exp(other);
  stale.mul_(2);
  CHECK(grad({hidden * 5 + stale}, {hidden})[0].item() == 5);
  CHECK(mentions(error_of([&] { grad({x * 2}, {unused}); }), "allow_unused"));
  CHECK(!grad({x * 2}, {unused}, {}, {.allow_unused = true})[0].defined());
  CHECK(mentions(error_of([] { sum(ones({2})).backward(); }), "does not require grad"));
  CHECK(mentions(error_of([] { leaf({1, 2}).backward(); }), "is no scalar"));
}

TEST_CASE("a stale saved tensor names its op and the write") {
  const int first = __LINE__ + 1;
  const Tensor y = tanh(leaf({1, 2}));
  y[0].mul_(2);
  const std::string message = error_of([&] { sum(y).backward(); });
  CHECK(mentions(message, line(first) + ")"));
  CHECK(mentions(message, "`mul_` at"));
  CHECK(mentions(message, line(first + 1)));
}

TEST_CASE("a freed graph names the pass that freed it") {
  const Tensor loss = sum(exp(leaf({1})));
  loss.backward({}, {.retain_graph = true});
  loss.backward();
  const int freeing = __LINE__ - 1;
  CHECK(mentions(error_of([&] { loss.backward(); }), line(freeing)));
}

TEST_CASE("leaves and special views cannot be written with grad mode on") {
  const Tensor x = leaf({1, 2});
  CHECK(mentions(error_of([&] { x.add_(1); }), "add_: in-place write to a leaf"));
  CHECK(mentions(error_of([&] { x[0].zero_(); }), "a view of a leaf"));
  const Tensor y = x * 2;
  const std::vector<Tensor> halves = y.chunk(2);
  CHECK(mentions(error_of([&] { halves[0].mul_(2); }), "one of several"));
  y.add_(1);
  const int write = __LINE__ - 1;
  CHECK(mentions(error_of([&] { halves[0] * 2; }), line(write)));
  const NoGrad no_grad;
  CHECK(x.add_(1).to_vector() == Numbers{2, 3});
}

TEST_CASE("writes through views are rebased, to second order") {
  const auto f = [](const Tensor& x, const Tensor& w) {
    const Tensor y = (x * x).t(), early = y[1];
    y.diagonal().mul_(w);
    y.index({Slice{}, 0}).copy_(sin(y.index({Slice{}, 1}).clone()));
    const Tensor buffer = zeros({3, 2});
    buffer.slice(0, 1).add_(early.clone() * w);
    return std::vector{y, early, buffer};
  };
  const GradcheckResult result = gradcheck(f, {randn({2, 2}), randn({2})}, {.order = 2});
  INFO(result);
  CHECK(result);
}

TEST_CASE("a write through data() goes unnoticed, as in PyTorch") {
  const Tensor x = leaf({0}), y = exp(x);
  y.data().fill_(7);
  y.backward();
  CHECK(x.grad().item() == 7);
}

TEST_CASE("inference tensors can be neither saved nor written later") {
  Tensor made;
  {
    const InferenceMode inference;
    made = ones({2}).mul_(2);
  }
  CHECK(mentions(error_of([&] { made* leaf({1, 2}); }), "inference mode"));
  CHECK(mentions(error_of([&] { made.zero_(); }), "inference mode"));
  CHECK((made.clone() * leaf({1, 2})).requires_grad());
}

TEST_CASE("hooks see, replace and can be removed, and retain_grad follows a write") {
  const Tensor x = leaf({1}), y = x * 2;
  y.retain_grad();
  const auto remove = y.register_hook([](const Tensor& g) { return g * 10; });
  y.mul_(3);
  double seen = 0;
  x.register_hook([&](const Tensor& g) { return seen = g.item(), Tensor(); });
  y.backward({}, {.retain_graph = true});
  CHECK(seen == 60);
  CHECK(y.grad().item() == 1);
  remove();
  y.backward();
  CHECK(seen == 6);
  x.register_hook([](const Tensor&) { return ones({2}); });
  CHECK(mentions(error_of([&] { x.backward(); }), "a hook replaced"));
}

TEST_CASE("a custom function is differentiable twice, and checks what it saved") {
  CHECK(gradcheck([](const Tensor& x) { return cube()(x); }, {randn({3})}, {.order = 2}));
  const Tensor x = leaf({2}) * 1, y = cube()(x);
  x.add_(1);
  CHECK(mentions(error_of([&] { y.backward(); }), "in-place writes moved it"));
}

TEST_CASE("a custom function may write in place, return its input, and have several results") {
  const Function doubled(
      "Doubled",
      [](Context& context, TensorList x) {
        context.mark_dirty(x[0]);
        const Tensor count = ones({1});
        context.mark_non_differentiable(count);
        return std::vector{x[0].mul_(2), count};
      },
      [](Context&, TensorList g) { return g[0] * 2; });
  const Tensor x = leaf({1, 2}), y = x * 1;
  CHECK(!doubled.apply({y.slice(0, 1)})[1].requires_grad());
  sum(y).backward();
  CHECK(x.grad().to_vector() == Numbers{1, 2});

  const Function same(
      "Same", [](Context&, TensorList in) { return in[0]; }, [](Context&, TensorList) { return ones({5}); });
  CHECK(x.is_leaf());
  CHECK(mentions(error_of([&] { same(y).add_(1); }), "custom Function"));
  CHECK(mentions(error_of([&] { sum(same(x)).backward(); }), "float64[5] for input 0"));
}

TEST_CASE("a backward pass can run inside another") {
  const Function checkpoint(
      "Checkpoint",
      [](Context& context, TensorList x) {
        context.save_for_backward(x);
        return sin(x[0]);
      },
      [](Context& context, TensorList g) {
        const GradMode grad_mode(true);
        const Tensor x = context.saved(0).detach().requires_grad_();
        return grad({sin(x)}, {x}, g);
      });
  const Tensor x = leaf({0.5});
  (checkpoint(x) * 2).backward();
  CHECK(x.grad().item() == Approx(2 * std::cos(0.5)));
}

TEST_CASE("a chain of a million ops runs backward and is destroyed") {
  const Tensor x = leaf({1});
  for (const bool runs : {true, false}) {
    Tensor y = x;
    for (int i = 0; i < 1'000'000; ++i) y = i % 2 == 0 ? y + x : relu(y);
    if (runs) y.backward();
  }
  CHECK(x.grad().item() == 500'001);
}

TEST_CASE("threads build separate graphs, also on a shared leaf") {
  const Tensor shared = leaf({2});
  std::vector<Tensor> own{leaf({1}), leaf({2}), leaf({3}), leaf({4})};
  const NoGrad only_this_thread;
  {
    std::vector<std::jthread> threads;
    threads.reserve(own.size());
    for (const Tensor& x : own) {
      threads.emplace_back([&] {
        for (int i = 0; i < 500; ++i) sum(x * shared).backward();
      });
    }
  }
  CHECK(shared.grad().item() == 5000);
  for (const Tensor& x : own) CHECK(x.grad().item() == 1000);
}

TEST_CASE("the optimizers take PyTorch's steps") {
  const auto after_three_steps = [](const Tensor& x, Optimizer&& optimizer) {
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      sum(pow(x, 4)).backward();
      optimizer.step();
    }
    return x.item();
  };
  const Tensor a = leaf({0.8}), b = leaf({0.8});
  // The expected values are those of torch.optim.SGD and torch.optim.AdamW.
  CHECK(after_three_steps(a, Sgd({a}, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.01})) ==
        Approx(0.06806244827519188).epsilon(1e-12));
  CHECK(after_three_steps(b, Adam({b}, {.lr = 0.1, .weight_decay = 0.01})) ==
        Approx(0.5088182660622599).epsilon(1e-12));
  CHECK(mentions(error_of([&] { const Sgd optimizer({a * 2}); }), "cannot be optimized"));
}
