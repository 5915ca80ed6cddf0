// The `samples` of an op's definition as arguments, and the variants that the tests derive from them.
#pragma once

#include <cmath>
#include <random>

#include "engine/dispatch/schema.hpp"
#include "engine/registry.hpp"
#include "gradsan/gradsan.hpp"
#include "tests/support/catch.hpp"

namespace gradsan::testing {

using Arguments = std::vector<Arg>;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<std::int64_t>;

inline std::vector<std::string> split_outside_braces(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  int depth = 0;
  for (const char letter : text) {
    depth += (letter == '{') - (letter == '}');
    if (letter == separator && depth == 0) {
      parts.emplace_back();
    } else if (letter != ' ' || !parts.back().empty()) {
      parts.back() += letter;
    }
  }
  std::erase(parts, "");
  return parts;
}

/// Turns one sample into arguments. The same text always gives the same values.
class SampleParser {
 public:
  /// Every dimension of size `emptied` gets size 0.
  explicit SampleParser(std::int64_t emptied = -1) : emptied_(emptied) {}

  Arguments parse(std::string_view sample) {
    Arguments args;
    for (const std::string& word : split_outside_braces(sample, ' ')) args.push_back(argument(word));
    return args;
  }

 private:
  static std::string_view inside(std::string_view word, size_t opening) {
    return word.substr(opening + 1, word.size() - opening - 2);
  }
  static bool is_real(std::string_view word) { return word.find_first_of(".en") != std::string_view::npos; }

  template <class T>
  static std::vector<T> numbers(std::string_view text) {
    std::vector<T> result;
    for (const std::string& word : split_outside_braces(text, ',')) {
      result.push_back(std::is_integral_v<T> ? static_cast<T>(std::stoll(word))
                                             : static_cast<T>(std::stod(word)));
    }
    return result;
  }

  Arg argument(const std::string& word) {
    if (word == "None") return {};
    if (word == "True" || word == "False") return word == "True";
    for (const DType dtype : {DType::boolean, DType::int64, DType::float32, DType::float64}) {
      if (word == dtype_name(dtype)) return dtype;
    }
    if (word[0] == '\'') return std::string(inside(word, 0));
    if (word[0] == '[')
      return is_real(word) ? Arg(numbers<double>(inside(word, 0)))
                           : Arg(numbers<std::int64_t>(inside(word, 0)));
    if (word[0] == '{') {
      Tensors list;
      for (const std::string& item : split_outside_braces(inside(word, 0), ' '))
        list.push_back(item == "None" ? Tensor() : tensor_of(item));
      return list;
    }
    if (word.back() == ')' || word.back() == ']') return tensor_of(word);
    return is_real(word) ? Arg(std::stod(word)) : Arg(std::int64_t{std::stoll(word)});
  }

  double uniform(double low, double high) {
    return low + (high - low) * std::ldexp(static_cast<double>(random_()), -32);
  }

  double element(const std::string& word) {
    switch (word[0]) {
      case 'f':
        return uniform(0, 1) < 0.5 ? uniform(-2, -0.1) : uniform(0.1, 2);
      case 'p':
      case 'c':
        return uniform(0.5, 2);
      case 'u':
      case 'm':
        return uniform(0.1, 0.9);
      case 'g':
        return uniform(1.5, 3);
      case 'b':
        return std::floor(uniform(0, 2));
      case 'i':
        return std::floor(uniform(0, std::stod(word.substr(1))));
      default:
        throw std::invalid_argument("no such kind of tensor: " + word);
    }
  }

  Tensor tensor_of(const std::string& word) {
    if (word.starts_with("t[")) return int_tensor(numbers<std::int64_t>(inside(word, 1)));
    if (word.starts_with("r[")) return tensor(numbers<double>(inside(word, 1))).requires_grad_();
    Sizes sizes = numbers<std::int64_t>(inside(word, word.find('(')));
    std::replace(sizes.begin(), sizes.end(), emptied_, std::int64_t{0});
    std::vector<double> values(detail::count_elements(sizes));
    for (double& value : values) value = element(word);
    Tensor x = tensor(values, sizes);
    if (word[0] == 'b' || word[0] == 'i') return x.to(word[0] == 'b' ? DType::boolean : DType::int64);
    if (word[0] == 'm') x = (eye(x.size(-1)) * 3 + (x + x.transpose(-2, -1)) / 2).contiguous();
    return x.requires_grad_(word[0] != 'c');
  }

  std::int64_t emptied_;
  std::mt19937 random_{1};
};

using Change = std::function<Tensor(const Tensor&)>;

inline Arguments with_each_tensor(Arguments args, const Change& change) {
  for (Arg& arg : args) {
    if (Tensor* x = std::get_if<Tensor>(&arg)) *x = change(*x);
    if (Tensors* list = std::get_if<Tensors>(&arg)) {
      for (Tensor& x : *list) x = x.defined() ? change(x) : x;
    }
  }
  return args;
}

inline Tensors tensors_in(const Arguments& args) {
  Tensors all;
  with_each_tensor(args, [&](const Tensor& x) { return all.emplace_back(x); });
  return all;
}

inline Tensors leaves_of(const Arguments& args) {
  Tensors leaves = tensors_in(args);
  std::erase_if(leaves, [](const Tensor& x) { return !x.requires_grad(); });
  return leaves;
}

struct Sample {
  const detail::Op* op;
  std::string text;

  std::string label() const {
    return std::string(op->schema.substr(0, op->schema.find('('))) + " on " + text;
  }
  Arguments arguments(std::int64_t emptied = -1) const { return SampleParser(emptied).parse(text); }

  /// As the replay calls it.
  Tensors call(const Arguments& args) const {
    if (op->random) manual_seed(0);
    return call_op(*op, op->parsed().overloads[0], args);
  }

  /// One list of arguments for each size in the sample, with that size changed to 0.
  std::vector<Arguments> empty_variants() const {
    Sizes seen;
    std::vector<Arguments> variants;
    for (const Tensor& x : tensors_in(arguments())) {
      for (const std::int64_t size : x.sizes()) {
        if (std::count(seen.begin(), seen.end(), size) == 0)
          variants.push_back(arguments(seen.emplace_back(size)));
      }
    }
    return variants;
  }
};

inline std::vector<Sample> all_samples() {
  std::vector<Sample> samples;
  for (const detail::Op* op : detail::all_ops()) {
    for (const std::string& text : split_outside_braces(op->samples, ';')) samples.push_back({op, text});
  }
  return samples;
}

/// `check` returns what is wrong, if anything.
inline void check_each_sample(const std::function<std::string(const Sample&)>& check) {
  for (const Sample& sample : all_samples()) {
    INFO(sample.label());
    std::string problem;
    try {
      problem = check(sample);
    } catch (const std::exception& error) {
      problem = std::string("threw ") + error.what();
    }
    CHECK(problem == "");
  }
}

/// The float64 results that have a gradient. The others vary with the inputs by design, or are rounded.
inline Tensors differentiable(Tensors results) {
  std::erase_if(results, [](const Tensor& x) {
    return !x.defined() || !x.requires_grad() || x.dtype() != DType::float64;
  });
  return results;
}

/// A number that depends on every finite element of the results, and not linearly, so that the gradient
/// that reaches the op has a derivative too.
inline Tensor score(const Tensors& results) {
  Tensor total = scalar_tensor(0.0);
  double phase = 0;
  for (const Tensor& x : results) {
    const Tensor phases = (arange(x.numel()) * 0.7 + ++phase).view(x.sizes());
    total = total + sum(sin(atan(where(isfinite(x), x, 0)) + phases));
  }
  return total;
}

/// Zeros for a leaf that `total` does not depend on.
inline Tensors gradients(const Tensor& total, const Tensors& leaves, bool create_graph = false) {
  Tensors result(leaves.size());
  if (total.requires_grad())
    result = grad({total}, leaves, {}, {.create_graph = create_graph, .allow_unused = true});
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (!result[i].defined()) result[i] = zeros(leaves[i].sizes(), leaves[i].dtype());
  }
  return result;
}

}  // namespace gradsan::testing
