// Tensors, views, indexing, storages and the registry.
#include <cmath>
#include <sstream>

#include "engine/registry.hpp"
#include "tests/engine/support.hpp"

using namespace gradsan;
using namespace gradsan::test;

namespace {

const Tensor made_before_main = ones({2}) + 1;

Tensor grid() { return arange(12.0).view({3, 4}); }

}  // namespace

TEST_CASE("a global tensor can be computed before main") {
  CHECK(made_before_main.to_vector() == Numbers{2, 2});
}

TEST_CASE("types are promoted as in PyTorch") {
  const Tensor floats = ones({2}, DType::float32), integers = arange(2), flags = integers > 0;
  CHECK((floats * 0.5).dtype() == DType::float32);
  CHECK((floats * scalar_tensor(0.5)).dtype() == DType::float32);
  CHECK((floats * ones({2})).dtype() == DType::float64);
  CHECK((integers * scalar_tensor(2, DType::float32)).dtype() == DType::float32);
  CHECK((integers * 2).dtype() == DType::int64);
  CHECK((integers / 2).to_vector() == Numbers{0, 0.5});
  CHECK((flags + flags).dtype() == DType::boolean);
  CHECK((flags + 1).to_vector() == Numbers{1, 2});
  CHECK(sum(flags).dtype() == DType::int64);
  CHECK((full({1}, 0.1, DType::float32) == 0.1).item<bool>());
  CHECK(mentions(error_of([&] { integers.mul_(0.5); }), "cannot be written to a tensor of type int64"));
}

TEST_CASE("integers keep all 64 bits and divide as in Python") {
  constexpr std::int64_t large = (std::int64_t{1} << 60) + 1,
                         lowest = std::numeric_limits<std::int64_t>::min();
  CHECK((int_tensor({large}) + 2).item<std::int64_t>() == large + 2);
  CHECK(floor_divide(int_tensor({-7, 7}), 2).to_vector() == Numbers{-4, 3});
  CHECK(remainder(int_tensor({-7, 7}), 2).to_vector() == Numbers{1, 1});
  CHECK(fmod(int_tensor({-7}), 2).item() == -1);
  CHECK(floor_divide(int_tensor({lowest}), -1).item<std::int64_t>() == lowest);
  CHECK(mentions(error_of([] { remainder(int_tensor({1}), 0); }), "division by zero"));
}

TEST_CASE("empty and 0-d tensors work throughout") {
  const Tensor none = zeros({0, 3}).requires_grad_();
  CHECK(sum(none).item() == 0);
  CHECK(std::isnan(mean(none).item()));
  CHECK(matmul(none.t(), none).to_vector() == Numbers(9, 0));
  sum(tanh(none) * ones({3})).backward();
  CHECK(none.grad().sizes().vec() == Sizes{0, 3});
  CHECK(sum(scalar_tensor(2), {0}).item() == 2);
  CHECK(scalar_tensor(2).flatten().sizes().vec() == Sizes{1});
}

TEST_CASE("views share their elements and their version") {
  const Tensor x = grid();
  x.t()[1].mul_(10);
  x.diagonal().fill_(-1);
  CHECK(x.to_vector() == Numbers{-1, 10, 2, 3, 4, -1, 6, 7, 8, 90, -1, 11});
  CHECK(x.version() == 2);
  x.detach().zero_();
  CHECK(x.version() == 3);
  x.data().fill_(1);
  CHECK(x.version() == 3);
  CHECK(sum(x).item() == 12);
}

TEST_CASE("reshape copies only where no view exists") {
  const Tensor x = grid();
  x.slice(1, 0, 4, 2).reshape({6}).zero_();
  CHECK(x[0].to_vector() == Numbers{0, 1, 0, 3});
  x.t().reshape({12}).zero_();
  CHECK(sum(x).item() == 36);
  CHECK(mentions(error_of([&] { x.t().view({12}); }), "use reshape"));
}

TEST_CASE("indexing reads as in NumPy") {
  const Tensor x = grid();
  CHECK(x.index({-1, Slice{1, 4, 2}}).to_vector() == Numbers{9, 11});
  CHECK(x.index({Ellipsis{}, 0, NewAxis{}}).sizes().vec() == Sizes{3, 1});
  CHECK(x[x > 9].to_vector() == Numbers{10, 11});
  CHECK(x.index({int_tensor({2, 0}), int_tensor({-1, 1})}).to_vector() == Numbers{11, 1});
  CHECK(x.index({Slice{}, x[0] < 2}).to_vector() == Numbers{0, 1, 4, 5, 8, 9});
  const Tensor cube = arange(24).view({2, 3, 4}), pair = int_tensor({0, 1});
  CHECK(cube.index({pair, Slice{}, pair}).to_vector() == Numbers{0, 4, 8, 13, 17, 21});
  CHECK(mentions(error_of([&] { x.index({0, 0, 0}); }), "too many indices"));
  CHECK(mentions(error_of([&] { x[int_tensor({3})]; }), "index 3 is out of range"));
  CHECK(mentions(error_of([&] { x[ones({2}) > 0]; }), "does not match"));
}

TEST_CASE("indexing writes, and can accumulate") {
  const Tensor x = zeros({2, 3});
  x.index_put_({0, Slice{1}}, tensor({1, 2}));
  x.index_put_({x == 0}, 5);
  x.index_put_({1, int_tensor({0, 0, 2})}, tensor({1, 1, 1}), true);
  CHECK(x.to_vector() == Numbers{5, 1, 2, 7, 5, 6});
}

TEST_CASE("a value that index_put_ overwrites gets no gradient") {
  const Tensor values = leaf({1, 2, 3});
  sum(zeros({2}).index_put_({int_tensor({0, 1, 0})}, values)).backward();
  CHECK(values.grad().to_vector() == Numbers{0, 1, 1});
}

TEST_CASE("writes that certainly overlap are refused") {
  const Tensor x = arange(6.0);
  CHECK(mentions(error_of([&] { x.slice(0, 1).copy_(x.slice(0, 0, 5)); }), "partly overlaps"));
  CHECK(mentions(error_of([&] { x.expand({2, 6}).add_(1); }), "share one address"));
  CHECK(x.version() == 0);
  x.add_(x);
  x.slice(0, 0, 6, 2).copy_(x.slice(0, 1, 6, 2));
  CHECK(x.to_vector() == Numbers{2, 2, 6, 6, 10, 10});
}

TEST_CASE("resizing never leads out of bounds") {
  const Tensor x = arange(4.0), tail = x.slice(0, 2);
  x.resize_({2, 3});
  CHECK(x.to_vector() == Numbers{0, 1, 2, 3, 0, 0});
  x.resize_storage_(16);
  for (const std::function<void()>& use : std::vector<std::function<void()>>{
           [&] { sum(x); }, [&] { tail.zero_(); }, [&] { tail.to_vector(); },
           [&] { tail.data_ptr<double>(); }, [&] { tail.as_strided({2}, {1}); },
           [&] { ones({2}).copy_(tail); }}) {
    CHECK(mentions(error_of(use), "needs a storage of"));
  }
  CHECK(empty({0}).set_(x, 1, {3}).to_vector() == Numbers{1, 0, 0});
  CHECK(tail.to_vector() == Numbers{0, 0});
  CHECK(mentions(error_of([&] { tail.as_strided({2}, {-1}); }), "negative"));
  CHECK(
      mentions(error_of([&] { tail.resize_({std::int64_t{1} << 40, std::int64_t{1} << 40}); }), "overflow"));
  CHECK(tail.sizes().vec() == Sizes{2});
  CHECK(mentions(error_of([] { leaf({1}).resize_({2}); }), "cannot be resized"));
}

TEST_CASE("an error names the op, the values and the caller's line") {
  const std::string message = error_of([] { linear(ones({2, 3}), ones({4, 5})); });
  const std::string place = "tensor_test.cpp:" + std::to_string(__LINE__ - 1);
  CHECK(mentions(message, "linear: the input float64[2, 3] does not fit the weight float64[4, 5]"));
  CHECK(mentions(message, place));
  CHECK(mentions(error_of([] { tanh(Tensor()); }), "undefined"));
}

TEST_CASE("large ops give the same bits on any number of threads") {
  const auto compute = [](int threads) {
    const int before = get_num_threads();
    set_num_threads(threads);
    manual_seed(1);
    const Tensor a = randn({300, 257}), b = randn({257, 300});
    const Tensor mixed = tanh(a * b.t() + a[0]).to(DType::float32);
    std::vector<Tensor> results{sum(mixed), sum(mixed, {0}), sum(mixed, {1}), matmul(a, b)};
    set_num_threads(before);
    return results;
  };
  const std::vector<Tensor> alone = compute(1), shared = compute(3);
  for (int i = 0; i < 3; ++i) CHECK(alone[i].to_vector() == shared[i].to_vector());
  CHECK(close(alone[3], shared[3]));
  CHECK(std::abs(sum(alone[1]).item() - alone[0].item()) < 1e-3);
}

TEST_CASE("matrix products agree with sums of products in every layout") {
  manual_seed(2);
  const Tensor a = randn({9, 14}), b = randn({14, 11});
  const Tensor expected = sum(a.unsqueeze(2) * b, {1});
  const auto layouts = [](const Tensor& x) {
    return std::vector{x, x.t().contiguous().t(), stack({x, x}, 2).select(2, 0),
                       cat({x, x}, 1).slice(1, x.size(1))};
  };
  for (const Tensor& left : layouts(a)) {
    for (const Tensor& right : layouts(b)) CHECK(close(mm(left, right), expected));
  }
  CHECK(close(matmul(a.expand({2, 1, 9, 14}), b.expand({3, 14, 11})), expected.expand({2, 3, 9, 11})));
  CHECK(close(mm(a.to(DType::float32), b.to(DType::float32)), expected, 1e-5));
}

TEST_CASE("random numbers follow their seed and their distribution") {
  manual_seed(3);
  const Tensor normal = randn({20000}), uniform = rand({20000});
  manual_seed(3);
  CHECK(randn({20000}).to_vector() == normal.to_vector());
  CHECK(std::abs(mean(normal).item()) < 0.03);
  CHECK(std::abs(mean(square(normal)).item() - 1) < 0.05);
  CHECK(std::abs(mean(uniform).item() - 0.5) < 0.01);
  CHECK(std::abs(mean(empty({20000}).bernoulli_(0.2)).item() - 0.2) < 0.015);
  Numbers order = randperm(5).to_vector();
  std::sort(order.begin(), order.end());
  CHECK(order == Numbers{0, 1, 2, 3, 4});
}

TEST_CASE("tensors print their values, and long ones their edges") {
  const auto text = [](const Tensor& x) { return (std::ostringstream() << x).str(); };
  CHECK(text(leaf({1, 2.5})) == "tensor([1, 2.5], requires_grad)");
  CHECK(text(arange(1000)) == "tensor([0, 1, 2, ..., 997, 998, 999], sizes=[1000], int64)");
  CHECK(text(eye(2) > 0) == "tensor([[true, false],\n        [false, true]], bool)");
}

TEST_CASE("the registry runs ops by their ATen names") {
  const std::vector<Arg> args{tensor({1, 2}), std::int64_t{3}, 2.0};
  CHECK(call_op(*find_op("add"), "Scalar", args)[0].to_vector() == Numbers{7, 8});
  CHECK(mentions(error_of([&] { call_op(*find_op("add"), "unheard", args); }), "no overload"));
  CHECK(mentions(error_of([&] { call_op(*find_op("tanh"), "", args); }), "expected 1 arguments"));
  CHECK(find_op("add_") == nullptr);
  const std::vector<std::string> names = op_names();
  CHECK(std::is_sorted(names.begin(), names.end()));
  CHECK(std::count(names.begin(), names.end(), "as_strided") == 1);
}

TEST_CASE("a memory limit makes ops throw, and counts only live tensors") {
  limit_tensor_memory(std::size_t{64} << 20);
  for (int i = 0; i < 4; ++i) CHECK(zeros({5 << 20}).numel() == 5 << 20);
  const std::string message = error_of([] { sum(zeros({1}).expand({1 << 30})); });
  limit_tensor_memory(SIZE_MAX);
  CHECK(mentions(message, "out of memory"));
}
