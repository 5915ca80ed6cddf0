// What the public functions add to the ops behind them, and choices that finite differences cannot see.
#include <cmath>

#include "gradsan/gradsan.hpp"
#include "tests/ops/thrown.hpp"
#include "tests/support/catch.hpp"

using namespace gradsan;

namespace {

using Values = std::vector<double>;
constexpr double inf = HUGE_VAL;

void check_close(const Tensor& actual, const Values& expected) {
  CHECK_THAT(actual.detach().to_vector(), Catch::Matchers::Approx(expected).margin(1e-12).epsilon(1e-9));
}

Tensor counting(IntList sizes) { return arange(empty(sizes).numel()).to(DType::float64).view(sizes); }

Tensor gradient_at(const Values& point, const std::function<Tensor(const Tensor&)>& f) {
  const Tensor x = tensor(point).requires_grad_();
  return grad({sum(f(x))}, {x})[0];
}

}  // namespace

TEST_CASE("convolution agrees with patches times weights across several chunks and threads") {
  manual_seed(1);
  const Tensor x = randn({3, 8, 21, 19}).requires_grad_(), weight = randn({16, 8, 3, 2}).requires_grad_();
  const Tensor direct = convolution(x, weight, {}, {.stride = {1, 2}, .padding = {2, 1}, .dilation = {2, 1}});
  const Tensor patches = im2col(x, {3, 2}, {.stride = {1, 2}, .padding = {2, 1}, .dilation = {2, 1}});
  const Tensor expected = matmul(weight.flatten(1), patches).view(direct.sizes()), seed = randn_like(direct);
  CHECK(max(abs(direct - expected)).item() < 1e-12);
  const auto ours = grad({direct}, {x, weight}, {seed}), theirs = grad({expected}, {x, weight}, {seed});
  for (const int i : {0, 1}) CHECK(max(abs(ours[i] - theirs[i])).item() < 1e-11);
}

TEST_CASE("image functions take one to three spatial dimensions") {
  const Tensor line = tensor({1, 4, 2, 3, 0}, {1, 1, 5});
  check_close(max_pool(line, {2}), {4, 3});
  check_close(max_pool(line, {2}, {.ceil_mode = true}), {4, 3, 0});
  check_close(avg_pool(line, {3}, {.stride = {2}, .padding = {1}, .count_include_pad = false}),
              {2.5, 3, 1.5});
  check_close(adaptive_max_pool(line, {2}), {4, 3});
  check_close(adaptive_avg_pool(counting({1, 2, 2, 2}), {1, 1, 2}), {3, 4});
  check_close(interpolate(counting({1, 1, 2}), {3}, Interpolation::linear, true), {0, 0.5, 1});
  check_close(interpolate(counting({1, 1, 1, 2}), {1, 4}), {0, 0, 1, 1});
  check_close(reflection_pad(line, {2, -3}), {2, 4, 1, 4});
  check_close(replication_pad(line, {-4, 1}), {0, 0});
  check_close(col2im(ones({1, 2, 2}), {1, 3}, {1, 2}), {1, 2, 1});
  check_close(grid_sample(counting({1, 1, 2, 2}), tensor({0, 5}, {1, 1, 1, 2}), Interpolation::linear,
                          Border::replicate),
              {2.5});
  CHECK(testing::throws("max_pool", [&] { max_pool(line, {}); }));
  CHECK(testing::throws("dilation", [&] { avg_pool(line, {2}, {.dilation = {2}}); }));
}

TEST_CASE("batch_norm updates the running statistics, also twice before a backward pass") {
  const Tensor x = tensor({1, 2, 6}, {3, 1}).requires_grad_(), center = zeros({1}), variance = ones({1});
  const auto step = [&] {
    return batch_norm(x, center, variance, {}, {}, {.training = true, .momentum = 0.5});
  };
  CHECK_NOTHROW(sum(step() * step()).backward());
  check_close(center, {2.25});
  check_close(variance, {5.5});
  check_close(batch_norm(x, center, variance, {}, {}, {.eps = 3.5})[2], {1.25});
}

TEST_CASE("attention takes bool masks and shared heads, and a query with nothing to see gives zeros") {
  const Tensor query = zeros({4, 2, 1}).requires_grad_(), key = ones({2, 2, 1}), value = counting({2, 2, 1});
  check_close(scaled_dot_product_attention(query, key, value, {.causal = true}),
              {0, 0.5, 0, 0.5, 2, 2.5, 2, 2.5});
  const Tensor result =
      scaled_dot_product_attention(query, key, value, {.mask = tensor({0, 0, 0, 1}, {2, 2}) == 1});
  check_close(result, {0, 1, 0, 1, 0, 3, 0, 3});
  CHECK(all(isfinite(grad({sum(result)}, {query})[0])).item<bool>());
}

TEST_CASE("lookups and class losses skip what they are told to") {
  check_close(
      gradient_at({1, 2, 3},
                  [](const Tensor& x) { return embedding(x.view({3, 1}), int_tensor({0, 2, 0}), -1); }),
      {2, 0, 0});
  check_close(embedding_bag(counting({4, 1}), int_tensor({1, 2, 3}), int_tensor({0, 2, 2})), {1.5, 0, 3});
  check_close(cross_entropy(tensor({0, 0, -inf, 0}, {2, 2}), int_tensor({1, -100})), {std::log(2)});
  CHECK_THROWS_AS(cross_entropy(zeros({1, 2}), int_tensor({2})), Error);
}

TEST_CASE("dropout keeps the expected value") {
  manual_seed(0);
  const Tensor x = ones({10000}), dropped = dropout(x, 0.25);
  CHECK(mean(dropped).item() == Approx(1).margin(0.03));
  CHECK(max(dropped).item() == Approx(4.0 / 3));
  CHECK(dropout(x, 0.25, false).is_same(x));
}

TEST_CASE("in-place forms write to their tensor and keep its history") {
  const auto through = [](const std::function<void(const Tensor&)>& write) {
    return gradient_at({-1, 2}, [&](const Tensor& x) {
      Tensor y = x.clone();
      write(y);
      return y;
    });
  };
  check_close(through([](const Tensor& y) { leaky_relu_(y, 0.25); }), {0.25, 1});
  check_close(through([](const Tensor& y) { hardswish_(y); }), {1.0 / 6, 7.0 / 6});
  check_close(through([](const Tensor& y) { scatter_(y, 0, int_tensor({1}), 5); }), {1, 0});
  check_close(through([](const Tensor& y) { scatter_add_(y, 0, int_tensor({1, 1}), y * 3); }), {4, 4});
  check_close(through([](const Tensor& y) { index_add_(y, 0, int_tensor({0, 0}), y * 2); }), {3, 3});
}

TEST_CASE("integers stay exact beyond the precision of float64") {
  constexpr std::int64_t big = std::int64_t{1} << 60;
  const Tensor x = int_tensor({big, big + 1, 1});
  CHECK(argmax(x).item<int>() == 1);
  CHECK(sort(x, 0, true).indices.to_vector() == Values{1, 0, 2});
  CHECK(cumsum(x, 0)[2].item<std::int64_t>() == 2 * big + 2);
  CHECK(scatter_add(x, 0, int_tensor({2, 2}), x)[2].item<std::int64_t>() == 2 * big + 2);
}

TEST_CASE("NaN is the largest value in a sort, and wins every extreme") {
  const Tensor x = tensor({1, std::nan(""), -inf, inf});
  CHECK(sort(x).indices.to_vector() == Values{2, 0, 3, 1});
  CHECK(topk(x, 2).indices.to_vector() == Values{1, 3});
  CHECK(argmin(x).item<int>() == 1);
  CHECK(std::isnan(median(x, 0).values.item()));
  CHECK(std::isnan(max_pool(x.view({1, 4}), {4}).item()));
  CHECK(all(isnan(softmax(x.narrow(0, 0, 2), 0))).item<bool>());
}

TEST_CASE("masks of -inf and equal values have finite gradients") {
  check_close(gradient_at({0, -inf, 0}, [](const Tensor& x) { return logsumexp(x); }), {0.5, 0, 0.5});
  check_close(gradient_at({0, -inf, 0}, [](const Tensor& x) { return log_softmax(x, 0)[0]; }),
              {0.5, 0, -0.5});
  check_close(gradient_at({-inf, -inf, 0}, [](const Tensor& x) { return logcumsumexp(x, 0)[2]; }), {0, 0, 1});
  check_close(gradient_at({0.1, 0.1, 0.1}, [](const Tensor& x) { return stddev(x); }), {0, 0, 0});
  check_close(gradient_at({0.1, 0.7}, [](const Tensor& x) { return cdist(x.view({1, 2}), x.view({1, 2})); }),
              {0, 0});
}

TEST_CASE("products have second derivatives at two zeros") {
  const auto slope = [](const Tensor& x) { return grad({prod(x)}, {x}, {}, {.create_graph = true})[0][0]; };
  check_close(gradient_at({0, 0, 3}, slope), {0, 3, 0});
}

TEST_CASE("solvers throw on a matrix that has no answer") {
  const Tensor singular = tensor({1, 2, 2, 4}, {2, 2}), swap = tensor({0, 2, 1, 0}, {2, 2});
  CHECK(testing::throws("singular", [&] { inverse(singular); }));
  CHECK(testing::throws("positive definite", [&] { cholesky(singular); }));
  check_close(det(singular), {0});
  check_close(solve(swap, tensor({4, 3})), {3, 2});
  check_close(slogdet(swap).first, {-1});
}
