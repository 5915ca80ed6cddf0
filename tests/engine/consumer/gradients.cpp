#if __has_include(<catch2/catch_all.hpp>)
#include <catch2/catch_all.hpp>
#else
#define CATCH_CONFIG_MAIN
#endif
#include <gradsan/catch.hpp>
#include <gradsan/gradsan.hpp>

using namespace gradsan;

TEST_CASE("right") {
  const auto f = [](const Tensor& x, const Tensor& w) { return softmax(matmul(x, w), 1); };
  CHECK_THAT(gradcheck(f, {randn({8, 8}), randn({8, 8})}, {.order = 2}), GradientsAgree());
}

TEST_CASE("wrong") {
  CHECK_THAT(gradcheck([](const Tensor& x) { return x * x.data(); }, {randn({3})}), GradientsAgree());
}
