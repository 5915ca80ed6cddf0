// Shared by the engine's tests.
#pragma once

#include "gradsan/gradsan.hpp"
#include "tests/support/catch.hpp"

namespace gradsan::test {

using Numbers = std::vector<double>;
using Sizes = std::vector<std::int64_t>;

inline Tensor leaf(List<double> values) { return tensor(values).requires_grad_(); }

inline bool close(const Tensor& a, const Tensor& b, double tolerance = 1e-12) {
  return a.sizes() == b.sizes() &&
         sum(abs(a.detach() - b.detach()) <= tolerance).item<std::int64_t>() == a.numel();
}

/// The message of the Error that `action` throws, or "no error".
inline std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline bool mentions(const std::string& text, const std::string& part) {
  UNSCOPED_INFO(text);
  return text.find(part) != std::string::npos;
}

}  // namespace gradsan::test
