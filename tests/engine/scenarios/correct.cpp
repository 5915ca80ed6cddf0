// Correct programs that tempt a false alarm. Each must be verified with nothing left unchecked.
#include "tests/engine/scenarios/scenario.hpp"

namespace gradsan::test {
namespace {

const Scenario view_writes("view_writes", [] {
  train([](const Model& m) {
    const Tensor z = linear(m.x, m.first), buffer = zeros({8, 6});
    z.slice(1, 0, 3).mul_(m.second.slice(1, 3));
    z.index_put_({z < -1}, -1.0);
    for (int row = 0; row < 8; ++row) buffer[row].copy_(z[7 - row]);
    return m.loss(buffer.relu_());
  });
});

const Scenario float32_network("float32_network", [] {
  const auto parameter = [](IntList sizes) { return (0.3 * randn(sizes, DType::float32)).requires_grad_(); };
  const Tensor kernel = parameter({4, 2, 3, 3}), head = parameter({3, 16});
  Adam optimizer({kernel, head});
  for (int step = 0; step < 4; ++step) {
    const Tensor maps = max_pool(relu(convolution(randn({5, 2, 6, 6}, DType::float32), kernel)), {2, 2});
    optimizer.zero_grad();
    cross_entropy(linear(dropout(abs(maps.flatten(1) - 0.5), 0.2), head), randint(0, 3, {5})).backward();
    optimizer.step();
  }
});

const Scenario gradient_penalty("gradient_penalty", [] {
  train([](const Model& m) {
    const Tensor x = m.x.clone().requires_grad_();
    const Tensor loss = m.loss(tanh(linear(x, m.first)));
    return loss + sum(square(grad({loss}, {x}, {}, {.create_graph = true})[0]));
  });
});

const Scenario per_sample_gradients("per_sample_gradients", [] {
  const Model m;
  const auto loss = [](const Tensor& w, const Tensor& x) { return sum(tanh(mv(w, x))); };
  vmap(grad(loss), {std::nullopt, 0})(m.first.detach(), m.x);
  sum(vmap(loss, {std::nullopt, 0})(m.first, m.x)).backward();
});

const Scenario right_function("right_function", [] {
  const Function product(
      "Product",
      [](Context& context, TensorList in) {
        context.save_for_backward(in);
        return in[0] * in[1];
      },
      [](Context& context, TensorList g) {
        return std::vector{g[0] * context.saved(1), g[0] * context.saved(0)};
      });
  train([&](const Model& m) { return m.loss(product(m.hidden(), m.second)); });
});

const Scenario right_kernels("right_kernels", [] {
  const Function wide = raw_square<double>(2), narrow = raw_square<float>(2);
  train(
      [&](const Model& m) { return m.loss(narrow(wide(m.hidden()).to(DType::float32)).to(DType::float64)); });
});

const Scenario logged_on_the_way("logged_on_the_way", [] {
  double total = 0;
  train([&](const Model& m) {
    const Tensor h = m.hidden();
    total += mean(h).item() + m.first.to_vector()[0];
    const Tensor shifted = exp(h - amax(h, {0, 1}).item());
    return m.loss(shifted / sum(shifted));
  });
});

const Scenario clipping_hook("clipping_hook", [] {
  train([](const Model& m) {
    const Tensor h = m.hidden();
    h.register_hook([](const Tensor& g) { return clamp(g, -0.01, 0.01); });
    return m.loss(h);
  });
});

const Scenario harmless_data("harmless_data", [] {
  const Model m;
  for (int step = 0; step < 4; ++step) {
    const Tensor z = linear(m.x, m.first), shifted = exp(z - amax(z.data(), {1}, true));
    const Tensor loss = m.loss(shifted / sum(shifted, {1}, true));
    loss.backward();
    loss.item();
    for (const Tensor& parameter : {m.first, m.second}) {
      parameter.data().sub_(parameter.grad(), 0.1);
      parameter.grad().zero_();
    }
  }
});

const Scenario undone_write("undone_write", [] {
  train([](const Model& m) {
    Tensor loss = m.loss(m.hidden());
    m.second.data().mul_(2);
    m.second.data().div_(2);
    return loss;
  });
});

const Scenario filled_through_pointer("filled_through_pointer", [] {
  const Model m;
  auto* const input = m.x.data_ptr<double>();
  Sgd optimizer({m.first, m.second});
  for (int step = 0; step < 5; ++step) {
    for (int i = 0; i < 32; ++i) input[i] = 0.1 * ((i + step) % 7);
    optimizer.zero_grad();
    m.loss(m.hidden()).backward();
    optimizer.step();
  }
});

const Scenario accumulation("accumulation", [] {
  const Model m;
  Sgd optimizer({m.first, m.second}, {.momentum = 0.9});
  Tensor state = zeros({8, 6});
  for (int step = 0; step < 9; ++step) {
    state = m.hidden() + 0.5 * state.detach();
    sum(state).backward({}, {.retain_graph = true});
    m.loss(state).backward();
    if (step % 3 != 2) continue;
    optimizer.step();
    optimizer.zero_grad();
  }
});

const Scenario batches_of_a_table("batches_of_a_table", [] {
  Tensor batch;
  const Tensor table = zeros({1 << 20, 4});
  int step = 0;
  train([&](const Model& m) {
    batch = table.narrow(0, 8 * step++, 8);
    return m.loss(tanh(linear(batch + m.x, m.first)));
  });
});

}  // namespace
}  // namespace gradsan::test
