// vmap, grad and gradcheck.
#include <cmath>

#include "gradsan/catch.hpp"
#include "tests/engine/support.hpp"

using namespace gradsan;
using namespace gradsan::test;

namespace {

using Binary = std::function<Tensor(const Tensor&, const Tensor&)>;
using Verdict = GradcheckResult::Verdict;

Tensor by_loop(const Binary& f, const Tensor& a, const Tensor& b, bool maps_b) {
  std::vector<Tensor> results(a.size(0));
  for (std::int64_t i = 0; i < a.size(0); ++i) results[i] = f(a[i], maps_b ? b[i] : b);
  return stack(results);
}

/// tanh, with a backward that `spoil` changes.
TensorFunction spoiled_tanh(const std::function<Tensor(const Tensor&)>& spoil) {
  const Function function(
      "Tanh",
      [](Context& context, TensorList x) {
        context.save_for_backward(x);
        return tanh(x[0]);
      },
      [spoil](Context& context, TensorList g) { return spoil(g[0] * (1 - square(tanh(context.saved(0))))); });
  return [function](const Tensor& x) { return function(x); };
}

}  // namespace

TEST_CASE("vmap agrees with a loop, in values and gradients") {
  const Binary functions[] = {
      [](const Tensor& x, const Tensor& y) { return tanh(x) * y[0] + sum(x); },
      [](const Tensor& x, const Tensor& y) { return matmul(x, y.t()) + dot(x[0], y[1]) + sum(mv(x, y[0])); },
      [](const Tensor& x, const Tensor& y) { return linear(x, y, y.select(1, 0)).reshape({-1}); },
      [](const Tensor& x, const Tensor& y) { return cat({x.t(), y.permute({1, 0})}, -1).unfold(0, 2, 1); },
      [](const Tensor& x, const Tensor& y) { return mean(stack({x, y}, 1), {0, -1}, true).squeeze(); },
      [](const Tensor& x, const Tensor& y) { return x.index({Slice{}, int_tensor({2, 2})}) * y.diagonal(); },
      [](const Tensor& x, const Tensor& y) { return gather(y, 1, (x > 0).to(DType::int64)) * x.chunk(2)[1]; },
      [](const Tensor& x, const Tensor& y) {
        return softmax(where(x > y, x, y.unsqueeze(0).expand({2, 2, 3})), -1);
      },
      [](const Tensor& x, const Tensor& y) {
        const Tensor z = x * 2;
        z[0].mul_(y[1]);
        z.index_put_({1, 2}, sum(y));
        return z;
      },
  };
  manual_seed(0);
  for (const Binary& f : functions) {
    for (const bool maps_second : {true, false}) {
      CAPTURE(&f - functions, maps_second);
      const Tensor a = randn({4, 2, 3}).requires_grad_();
      const Tensor b = (maps_second ? randn({4, 2, 3}) : randn({2, 3})).requires_grad_();
      const Tensor mapped = vmap(f, {0, maps_second ? std::optional<std::int64_t>(0) : std::nullopt})(a, b);
      const Tensor looped = by_loop(f, a, b, maps_second), seed = randn_like(looped);
      REQUIRE(close(mapped, looped));
      const std::vector<Tensor> got = grad({mapped}, {a, b}, {seed}),
                                expected = grad({looped}, {a, b}, {seed});
      CHECK(close(got[0], expected[0]));
      CHECK(close(got[1], expected[1]));
    }
  }
}

TEST_CASE("vmap nests, and maps any dimension") {
  const Tensor a = randn({2, 3}), b = randn({4, 3});
  const auto product = [](const Tensor& x, const Tensor& y) { return dot(x, y); };
  CHECK(close(vmap(vmap(product, {std::nullopt, 0}), {0, std::nullopt})(a, b), matmul(a, b.t())));
  CHECK(close(vmap([](const Tensor& column) { return column * 2; }, {1}, 1)(a), a * 2));
  CHECK(close(vmap([](const Tensor&) { return ones({2}); })(b), ones({4, 2})));
}

TEST_CASE("vmap of grad gives each sample's gradient") {
  const Binary loss = [](const Tensor& w, const Tensor& x) { return sum(tanh(mv(w.t(), x))); };
  const Tensor w = randn({3, 2}), xs = randn({5, 3});
  const Binary one_gradient = [&](const Tensor& x, const Tensor& weights) { return grad(loss)(weights, x); };
  const Tensor expected = by_loop(one_gradient, xs, w, false);
  const Tensor per_sample = vmap(grad(loss), {std::nullopt, 0})(w, xs);
  CHECK(close(per_sample, expected));
  CHECK(!per_sample.requires_grad());

  w.requires_grad_();
  CHECK(close(vmap([&](const Tensor& x) { return grad({loss(w, x)}, {w})[0]; })(xs), expected));
  const auto penalty = [&](const Tensor& weights) {
    return square(vmap(grad(loss), {std::nullopt, 0})(weights, xs));
  };
  CHECK_THAT(gradcheck(penalty, {w}), GradientsAgree());
}

TEST_CASE("grad nests, and sees through vmap and custom functions") {
  const auto cubed = [](const Tensor& x) { return pow(x, 3); };
  CHECK(vmap(grad(grad(cubed)))(tensor({1, 2})).to_vector() == Numbers{6, 12});
  CHECK(grad([&](const Tensor& x) { return sum(vmap(cubed)(x)); })(tensor({1, 2})).to_vector() ==
        Numbers{3, 12});
  const TensorFunction custom = spoiled_tanh([](const Tensor& g) { return g; });
  const Tensor x = randn({3});
  CHECK(close(vmap(grad([&](const Tensor& v) { return custom.call({v})[0]; }))(x), 1 - square(tanh(x))));
}

TEST_CASE("vmap refuses what has no meaning for one sample") {
  const Tensor x = randn({3, 2}), shared = zeros({2});
  CHECK(mentions(error_of([&] { vmap([](const Tensor& v) { return v * v[0].item(); })(x); }),
                 "no values to read"));
  CHECK(
      mentions(error_of([&] { vmap([&](const Tensor& v) { return shared.add_(v); })(x); }), "is not mapped"));
  CHECK(mentions(error_of([&] { vmap([](const Tensor& v) { return sum(v, {1}); })(x); }),
                 "dimension out of range: 1"));
  CHECK(mentions(error_of([&] { vmap([](const Tensor& a, const Tensor&) { return a; })(x, shared); }),
                 "differ in size"));
}

TEST_CASE("gradcheck passes right gradients in any type and size, and leaves its inputs alone") {
  manual_seed(4);
  const TensorFunction right = spoiled_tanh([](const Tensor& g) { return g; });
  const Tensor x = randn({2, 3}, DType::float32).t().requires_grad_();
  CHECK_THAT(gradcheck(right, {x}, {.order = 2}), GradientsAgree());
  CHECK(!x.grad().defined());
  CHECK_THAT(gradcheck(right, {randn({5000})}), GradientsAgree());
  CHECK_THAT(gradcheck([](const Tensor& v) { return mean(relu(v)); }, {randn({5000})}), GradientsAgree());
  CHECK_THAT(gradcheck([](const Tensor& v) { return relu(v); }, {tensor({0, 1, 1e-7})}), GradientsAgree());
  CHECK_THAT(gradcheck([](const Tensor& v) { return sum(softmax(v, 0)); }, {randn({4})}), GradientsAgree());
  CHECK_THAT(gradcheck([](const Tensor& v) { return log(v); }, {tensor({1e-5, 1e5})}), GradientsAgree());
}

TEST_CASE("gradcheck says what kind of error it found") {
  manual_seed(5);
  const auto verdict_on = [](const std::function<Tensor(const Tensor&)>& spoil, std::int64_t size) {
    return gradcheck(spoiled_tanh(spoil), {randn({size, 2})});
  };
  for (const std::int64_t size : {3, 3000}) {
    CAPTURE(size);
    CHECK(mentions(verdict_on([](const Tensor& g) { return g * 1.001; }, size).message, "1.001 times"));
    CHECK(mentions(verdict_on([](const Tensor& g) { return -g; }, size).message, "wrong sign"));
    CHECK(mentions(verdict_on([](const Tensor& g) { return g * 0; }, size).message, "is zero"));
    const GradcheckResult one =
        verdict_on([](const Tensor& g) { return g.clone().index_put_({2, 1}, 0.25); }, size);
    CHECK(one.verdict == Verdict::fail);
    CHECK(one.index == Sizes{2, 1});
    CHECK(one.claimed == 0.25);
    CHECK(verdict_on([](const Tensor& g) { return g.clone().index_put_({2, 1}, NAN); }, size).index ==
          Sizes{2, 1});
  }
  CHECK(
      !GradientsAgree().match(gradcheck([](const Tensor& x) { return 1e-9 * x * x.data(); }, {randn({2})})));
}

TEST_CASE("gradcheck finds a backward that is right but not differentiable") {
  const TensorFunction detached = spoiled_tanh([](const Tensor& g) { return g.detach(); });
  CHECK(gradcheck(detached, {randn({3})}));
  const GradcheckResult second = gradcheck(detached, {randn({3})}, {.order = 2});
  CHECK(second.verdict == Verdict::fail);
  CHECK(second.order == 2);
}

TEST_CASE("gradcheck does not pass what it could not check") {
  CHECK(gradcheck([](const Tensor& x) { return x * rand_like(x); }, {ones({2})}).verdict ==
        Verdict::inconclusive);
  CHECK(gradcheck([](const Tensor& x) { return log(x); }, {tensor({-1})}).verdict == Verdict::inconclusive);
  CHECK(!gradcheck([](const Tensor& x) { return floor(x); }, {tensor({1})}));
  CHECK(mentions(error_of([] { gradcheck([](const Tensor& x) { return x; }, {arange(2)}); }),
                 "no input is a floating"));
}

TEST_CASE("gradcheck takes code that uses no tensors") {
  const auto rosenbrock = [](std::span<const double> x) {
    return std::pow(1 - x[0], 2) + 100 * std::pow(x[1] - x[0] * x[0], 2);
  };
  const auto gradient_with = [](double factor) {
    return [factor](std::span<const double> x, std::span<double> out) {
      out[0] = -2 * (1 - x[0]) - 400 * x[0] * (x[1] - x[0] * x[0]);
      out[1] = factor * (x[1] - x[0] * x[0]);
    };
  };
  CHECK_THAT(gradcheck(rosenbrock, gradient_with(200), {-1.2, 1.0}), GradientsAgree());
  CHECK_THAT(gradcheck(rosenbrock, gradient_with(200), {1.0, 1.0}), GradientsAgree());
  const GradcheckResult wrong = gradcheck(rosenbrock, gradient_with(100), {-1.2, 1.0});
  CHECK(mentions(wrong.message,
                 "The gradient by x is wrong at [1]: it is -44, and finite differences give -88"));
}
