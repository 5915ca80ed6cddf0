// Runs the programs of tests/python/test_engine_parity.py on the engine.
//
// A line of input is `GRAD_MODE OP FIRST SECOND NUMBERS...`, where FIRST and SECOND index the tensors made so
// far. Each gets one line of output: `raises` and the message, or what the op reports and `ok`.
#include <gradsan/gradsan.hpp>
#include <iomanip>
#include <iostream>
#include <map>
#include <sstream>

using namespace gradsan;

namespace {

using X = const Tensor&;
using N = const std::vector<std::int64_t>&;

void print(X x) {
  if (!x.defined()) return;
  for (const double value : x.to_vector()) std::cout << ' ' << value;
}

Tensor ramp(N numbers) {
  const IntList sizes(numbers.data() + 1, numbers.size() - 1);
  return sin(arange(empty(sizes).numel()) + static_cast<double>(numbers[0])).view(sizes).clone();
}

Tensor third_mask(X x) { return (remainder(arange(x.numel()), 3) == 0).view(x.sizes()); }

const std::map<std::string, Tensor (*)(X, X, N)> makers = {
    {"leaf", [](X, X, N n) { return ramp(n).requires_grad_(); }},
    {"constant", [](X, X, N n) { return ramp(n); }},
    {"select", [](X a, X, N n) { return a.select(n[0], n[1]); }},
    {"slice", [](X a, X, N n) { return a.slice(n[0], n[1], n[2], n[3]); }},
    {"transpose", [](X a, X, N n) { return a.transpose(n[0], n[1]); }},
    {"unsqueeze", [](X a, X, N n) { return a.unsqueeze(n[0]); }},
    {"squeeze", [](X a, X, N) { return a.squeeze(); }},
    {"diagonal", [](X a, X, N n) { return a.diagonal(n[0]); }},
    {"expand", [](X a, X, N n) { return a.expand(n); }},
    {"unfold", [](X a, X, N n) { return a.unfold(n[0], n[1], n[2]); }},
    {"view", [](X a, X, N n) { return a.view(n); }},
    {"reshape", [](X a, X, N n) { return a.reshape(n); }},
    {"chunk", [](X a, X, N n) { return a.chunk(2, n[0]).back(); }},
    {"unbind", [](X a, X, N n) { return a.unbind(n[0]).at(0); }},
    {"detach", [](X a, X, N) { return a.detach(); }},
    {"data", [](X a, X, N) { return a.data(); }},
    {"clone", [](X a, X, N) { return a.clone(); }},
    {"contiguous", [](X a, X, N) { return a.contiguous(); }},
    {"tanh", [](X a, X, N) { return tanh(a); }},
    {"sin", [](X a, X, N) { return sin(a); }},
    {"scale", [](X a, X, N) { return a * 0.75; }},
    {"sum", [](X a, X, N n) { return sum(a, n); }},
    {"add", [](X a, X b, N) { return a + b; }},
    {"mul", [](X a, X b, N) { return a * b; }},
    {"mm", [](X a, X b, N) { return mm(a, b); }},
    {"stack", [](X a, X b, N) { return stack({a.contiguous(), b.contiguous()}); }},
    {"index", [](X a, X, N n) { return a[int_tensor(n)]; }},
    {"mask", [](X a, X, N) { return a[third_mask(a)]; }},
};

const std::map<std::string, void (*)(X, X, N)> actions = {
    {"add_", [](X a, X b, N) { a.add_(b); }},
    {"mul_", [](X a, X b, N) { a.mul_(b); }},
    {"copy_", [](X a, X b, N) { a.copy_(b); }},
    {"scale_", [](X a, X, N) { a.mul_(0.5); }},
    {"tanh_", [](X a, X, N) { a.tanh_(); }},
    {"fill_", [](X a, X, N) { a.fill_(0.25); }},
    {"zero_", [](X a, X, N) { a.zero_(); }},
    {"masked_fill_", [](X a, X, N) { a.masked_fill_(third_mask(a), 0.5); }},
    {"index_put_", [](X a, X b, N n) { a.index_put_({int_tensor(n)}, b, true); }},
    {"backward", [](X a, X, N n) { sum(sin(a)).backward({}, {.retain_graph = n[0] != 0}); }},
    {"second_order",
     [](X a, X b, N) {
       print(grad({sum(sin(grad({sum(sin(a))}, {b}, {}, {.create_graph = true})[0]))}, {b}, {},
                  {.retain_graph = true})[0]);
     }},
    {"values", [](X a, X, N) { print(a); }},
    {"state", [](X a, X, N) { std::cout << ' ' << a.version() << ' ' << a.requires_grad(); }},
    {"grad", [](X a, X, N) { print(a.grad()); }},
};

}  // namespace

int main() {
  std::cout << std::setprecision(17);
  std::vector<Tensor> tensors;
  for (std::string line; std::getline(std::cin, line);) {
    if (line == "reset") {
      tensors.clear();
      continue;
    }
    std::istringstream words(line);
    bool grad_enabled = true;
    std::string op;
    std::size_t first = 0, second = 0;
    words >> grad_enabled >> op >> first >> second;
    std::vector<std::int64_t> numbers;
    for (std::int64_t number = 0; words >> number;) numbers.push_back(number);
    const Tensor a = first < tensors.size() ? tensors[first] : Tensor();
    const Tensor b = second < tensors.size() ? tensors[second] : Tensor();
    try {
      const GradMode mode(grad_enabled);
      makers.contains(op) ? tensors.push_back(makers.at(op)(a, b, numbers)) : actions.at(op)(a, b, numbers);
      std::cout << " ok\n";
    } catch (const Error& error) {
      std::cout << "raises " << error.what() << '\n';
    }
  }
}
