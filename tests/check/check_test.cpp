#include <cmath>
#include <gradsan/autograd.hpp>
#include <gradsan/ops.hpp>
#include <gradsan/record.hpp>
#include <random>

#include "analyzers/check/check.hpp"
#include "analyzers/check/geometry.hpp"
#include "analyzers/check/steps.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/temporary_folder.hpp"

namespace gradsan {
namespace {

CheckResult checked(const std::function<void()>& program, const AnalysisOptions& options = {}) {
  const testing::TemporaryFolder folder;
  {
    const Recording recording(folder / "t.gradtrace");
    program();
  }
  return check_gradients(folder / "t.gradtrace", options);
}

std::vector<std::string> reasons(const CheckResult& result) {
  std::vector<std::string> all;
  all.reserve(result.coverage.unchecked.size());
  for (const Unchecked& place : result.coverage.unchecked) all.push_back(place.reason);
  return all;
}

Function sine(double factor) {
  return {
      "Sine",
      [](Context& context, TensorList inputs) {
        context.save_for_backward(inputs);
        return sin(inputs[0]);
      },
      [=](Context& context, TensorList gradients) { return gradients[0] * cos(context.saved(0)) * factor; }};
}

// A few random ops, views and writes on a square matrix.
Tensor scramble(Tensor x, const Tensor& weight, std::mt19937& random) {
  for (int i = 0; i < 5; ++i) {
    switch (random() % 7) {
      case 0:
        x = tanh(mm(x, weight));
        break;
      case 1:
        x = x.t() + weight[1];
        break;
      case 2:
        x = x + 1.0;
        x.slice(1, 0, 6, 2).mul_(weight.detach().slice(1, 0, 3));
        break;
      case 3:
        x = x + relu(x);
        break;
      case 4:
        x = x - mean(x, {0}, true).expand({6, 6}) * 0.5;
        break;
      case 5:
        x = cat({x.slice(0, 3), x.slice(0, 0, 3) * x.diagonal().detach()});
        break;
      default:
        x = x + clamp(x, -0.3, 0.1);
    }
  }
  return x;
}

CheckResult check_random_program(unsigned seed, DType dtype, double factor) {
  return checked([=] {
    std::mt19937 random(seed);
    manual_seed(seed);
    const Tensor front = randn({6, 6}, dtype).requires_grad_().named("front");
    const Tensor back = randn({6, 6}, dtype).requires_grad_().named("back");
    const Tensor hidden = sine(factor)(scramble(front, front, random));
    mean(scramble(hidden + back, back, random) * randn({6, 6}, dtype)).backward();
  });
}

TEST_CASE("random programs pass, and fail at their Function once its backward is off by a thousandth") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    INFO("seed " << seed);
    const DType dtype = seed % 2 == 0 ? DType::float32 : DType::float64;
    const CheckResult right = check_random_program(seed, dtype, 1);
    CHECK(right.mismatches.empty());
    CHECK(reasons(right) == std::vector<std::string>());
    CHECK(right.coverage.replayed == right.coverage.nodes);

    const CheckResult wrong = check_random_program(seed, dtype, 1.001);
    CHECK(reasons(wrong) == std::vector<std::string>());
    REQUIRE(wrong.mismatches.size() == 1);
    const Finding& finding = wrong.mismatches[0].finding;
    CHECK_THAT(finding.message, Catch::Matchers::EndsWith("is 1.001 times the true one"));
    CHECK(finding.parameters == std::vector<std::string>{"front"});
    for (const ParameterResult& parameter : wrong.parameters) {
      CHECK(parameter.verdict == (parameter.name == "front" ? Verdict::fail : Verdict::pass));
      CHECK(std::isnan(parameter.relative_error) == (parameter.name == "front"));
    }
  }
}

TEST_CASE("a cut fails only if it loses gradient") {
  const auto effect = [](const std::function<Tensor(const Tensor&)>& use) {
    const CheckResult result = checked([&] {
      manual_seed(0);
      sum(use(randn({5}).requires_grad_() * 2.0) * randn({5})).backward();
    });
    REQUIRE(result.cuts.size() == 1);
    return result.cuts.begin()->second;
  };
  const auto softmax = [](const Tensor& x) { return exp(x) / sum(exp(x)); };
  CHECK(effect([&](const Tensor& h) { return softmax(h - mean(h.data())); }).verdict == Verdict::pass);
  const HiddenEffect lost = effect([](const Tensor& h) { return h - mean(h.data()); });
  CHECK((lost.verdict == Verdict::fail && !lost.straight_through));
  const HiddenEffect rounded = effect([](const Tensor& h) { return h + (round(h) - h).data(); });
  CHECK((rounded.verdict == Verdict::fail && rounded.straight_through));
}

TEST_CASE("a deep graph is replayed and freed without recursion") {
  const CheckResult result = checked([] {
    Tensor x = ones({40}).requires_grad_();
    for (int i = 0; i < 50'000; ++i) x = x + 1e-3;
    sum(x).backward();
  });
  CHECK(result.coverage.replayed > 50'000);
  CHECK(reasons(result) == std::vector<std::string>());
}

TEST_CASE("reading by strides takes the same elements and gradients as as_strided") {
  std::mt19937 random(0);
  const auto below = [&](int limit) { return static_cast<std::int64_t>(random() % limit); };
  const check::Geometry whole{{4, 3, 5}, {1, 20, 4}, 7};
  for (int round = 0; round < 300; ++round) {
    check::Geometry part{.offset = whole.offset + below(10)};
    for (std::int64_t dim = below(4); dim > 0; --dim) {
      part.sizes.push_back(1 + below(4));
      part.strides.push_back(below(9));
    }
    const Tensor storage = randn({60}).requires_grad_();
    const Tensor tensor = storage.as_strided(whole.sizes, whole.strides, 0).contiguous();
    if (!whole.covers(part)) {
      CHECK_THROWS_AS(check::read(tensor, whole, part), check::Unverifiable);
      continue;
    }
    const Tensor expected = storage.as_strided(part.sizes, part.strides, part.offset - whole.offset);
    const Tensor actual = check::read(tensor, whole, part);
    CHECK(actual.to_vector() == expected.to_vector());
    CHECK(grad({sum(actual)}, {storage})[0].to_vector() == grad({sum(expected)}, {storage})[0].to_vector());
  }
}

}  // namespace
}  // namespace gradsan
