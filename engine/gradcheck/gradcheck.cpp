// Turns a function of tensors into one scalar problem for each order.
#include <cmath>
#include <ostream>

#include "engine/gradcheck/differences.hpp"
#include "engine/kernels/memory.hpp"
#include "engine/record/hooks.hpp"
#include "gradsan/autograd.hpp"
#include "gradsan/ops.hpp"

namespace gradsan {
using namespace detail;
namespace {

using Tensors = std::vector<Tensor>;

double rounding_unit(DType dtype) { return dtype == DType::float32 ? 0x1p-23 : 0x1p-52; }

/// Far enough from zero that no element of an output goes unchecked.
Tensor random_weights(const Tensor& output, Normals& normals) {
  std::vector<double> weights(output.numel());
  for (double& weight : weights) {
    weight = normals.next();
    weight += std::copysign(0.5, weight);
  }
  return tensor(weights, output.sizes());
}

/// The weighted sum of a function's outputs, as a function of some of its inputs.
class Weighted {
 public:
  using Function = std::function<Tensors(TensorList)>;

  Weighted(Function function, Tensors inputs, std::vector<size_t> variables, Normals& normals)
      : inputs(std::move(inputs)), variables(std::move(variables)), function_(std::move(function)) {
    const Tensors outputs = outputs_at(fresh_inputs(point()));
    for (const Tensor& output : outputs) weights.push_back(random_weights(output, normals));
    require(!weights.empty(), "the function returns no floating tensor");
  }

  std::vector<double> point() const { return flattened(variables_of(inputs)); }

  std::vector<double> gradient() const {
    return flattened(gradients_at(fresh_inputs(point()), weights, false));
  }

  /// Grad mode stays on, since the function may take gradients itself.
  Evaluation evaluate(std::span<double> point) const {
    const Tensors outputs = outputs_at(fresh_inputs(point));
    long double sum = 0;
    double rounding = 0;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const std::vector<double> values = outputs[i].to_vector();
      const double* factors = elements<double>(weights[i]);
      double squares = 0;
      for (size_t j = 0; j < values.size(); ++j) {
        sum += static_cast<long double>(values[j]) * factors[j];
        squares += values[j] * factors[j] * values[j] * factors[j];
      }
      rounding += std::sqrt(squares) * rounding_unit(outputs[i].dtype());
    }
    const auto value = static_cast<double>(sum);
    return {value, rounding + std::abs(value) * rounding_unit(DType::float64)};
  }

  Tensors gradients_at(TensorList arguments, TensorList seeds, bool create_graph) const {
    const Tensors outputs = outputs_at(arguments), leaves = variables_of(arguments);
    Tensors roots, root_seeds, gradients(leaves.size());
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (!outputs[i].requires_grad()) continue;
      roots.push_back(outputs[i]);
      root_seeds.push_back(seeds[i]);
    }
    if (!roots.empty()) {
      gradients = grad(roots, leaves, root_seeds,
                       {.retain_graph = true, .create_graph = create_graph, .allow_unused = true});
    }
    for (size_t i = 0; i < leaves.size(); ++i) {
      if (!gradients[i].defined()) gradients[i] = zeros_like(leaves[i]);
    }
    return gradients;
  }

  Tensors inputs;
  std::vector<size_t> variables;
  Tensors weights;

 private:
  static std::vector<double> flattened(const Tensors& tensors) {
    std::vector<double> all;
    for (const Tensor& tensor : tensors) {
      const std::vector<double> values = tensor.to_vector();
      all.insert(all.end(), values.begin(), values.end());
    }
    return all;
  }

  Tensors variables_of(TensorList arguments) const {
    Tensors chosen;
    for (const size_t position : variables) chosen.push_back(arguments[position]);
    return chosen;
  }

  /// Each variable keeps its layout, unless its elements share addresses.
  Tensors fresh_inputs(List<double> point) const {
    Tensors arguments = inputs;
    const double* next = point.data();
    for (const size_t position : variables) {
      const Tensor& model = inputs[position];
      const Tensor values = tensor(List<double>(next, model.numel()), model.sizes());
      const bool is_plain = model.is_contiguous() || may_overlap_itself(model.sizes(), model.strides());
      arguments[position] =
          (is_plain ? values : empty_strided(model.sizes(), model.strides()).copy_(values)).requires_grad_();
      next += model.numel();
    }
    return arguments;
  }

  Tensors outputs_at(TensorList arguments) const {
    Tensors outputs;
    {
      const UserCode user_code;
      outputs = function_(arguments);
    }
    std::erase_if(outputs,
                  [](const Tensor& output) { return !output.defined() || !is_floating(output.dtype()); });
    bool fits = weights.empty() || outputs.size() == weights.size();
    for (size_t i = 0; fits && i < std::min(outputs.size(), weights.size()); ++i)
      fits = outputs[i].sizes() == weights[i].sizes();
    require(fits, "the function's outputs change their sizes when the inputs move a little");
    return outputs;
  }

  Function function_;
};

GradcheckResult with_subject(GradcheckResult result, int order) {
  result.message = (order == 1 ? "The gradient " : "The gradient of the gradient ") + result.message;
  result.order = order;
  return result;
}

GradcheckResult check(const Weighted& weighted, size_t input_count, int order,
                      const GradcheckOptions& options) {
  ScalarProblem problem{[&](std::span<double> point) { return weighted.evaluate(point); }, weighted.point(),
                        weighted.gradient()};
  for (const size_t position : weighted.variables) {
    const std::string name = position < input_count
                                 ? concat({"input ", position})
                                 : concat({"the incoming gradient of output ", position - input_count});
    problem.inputs.push_back({position, name, weighted.inputs[position].sizes().vec()});
  }
  return with_subject(compare_with_differences(problem, options), order);
}

/// The gradient as a function of the inputs and of the weights, which follow them.
Weighted gradient_function(const Weighted& first, Normals& normals) {
  const size_t count = first.inputs.size();
  Tensors inputs = first.inputs;
  std::vector<size_t> variables = first.variables;
  for (const Tensor& weights : first.weights) {
    variables.push_back(inputs.size());
    inputs.push_back(weights);
  }
  const auto gradients = [&first, count](TensorList all) {
    return first.gradients_at(TensorList(all.data(), count),
                              TensorList(all.data() + count, all.size() - count), true);
  };
  return {gradients, std::move(inputs), std::move(variables), normals};
}

std::vector<size_t> choose_variables(TensorList inputs) {
  const bool any_marked = std::any_of(inputs.begin(), inputs.end(),
                                      [](const Tensor& x) { return x.defined() && x.requires_grad(); });
  std::vector<size_t> variables;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].defined() || !(any_marked ? inputs[i].requires_grad() : is_floating(inputs[i].dtype())))
      continue;
    variables.push_back(i);
  }
  require(!variables.empty(), "no input is a floating tensor");
  return variables;
}

}  // namespace

GradcheckResult gradcheck(const TensorFunction& f, TensorList inputs, const GradcheckOptions& options,
                          CallSite where) {
  const Entry entry("gradcheck", where);
  require(options.order == 1 || options.order == 2, "the order is 1 or 2, not ", options.order);
  require(f.arity.value_or(inputs.size()) == inputs.size(), "the function takes ", f.arity.value_or(0),
          " tensors, not ", inputs.size());
  // Thousands of trial runs are not the program's own computation.
  const Override muted(record::muted, true);
  const GradMode grad_mode(true);
  Normals normals(options.seed);
  const Weighted first(f.call, inputs.vec(), choose_variables(inputs), normals);
  GradcheckResult result = check(first, inputs.size(), 1, options);
  return result && options.order == 2 ? check(gradient_function(first, normals), inputs.size(), 2, options)
                                      : result;
}

GradcheckResult gradcheck(const std::function<double(std::span<double>)>& f,
                          const std::function<void(std::span<double>, std::span<double>)>& gradient,
                          List<double> at, const GradcheckOptions& options, CallSite where) {
  {
    const Entry entry("gradcheck", where);
    require(options.order == 1, "a plain function can be checked to the first order only");
    require(!at.empty(), "the point has no elements");
  }
  const auto evaluate = [&](std::span<double> x) {
    const double value = f(x);
    return Evaluation{value, 2 * std::abs(value) * rounding_unit(DType::float64)};
  };
  ScalarProblem problem{
      evaluate, at.vec(), std::vector<double>(at.size()), {{0, "x", {static_cast<int64_t>(at.size())}}}};
  std::vector<double> scratch = at.vec();
  gradient(scratch, problem.claimed);
  return with_subject(compare_with_differences(problem, options), 1);
}

std::ostream& operator<<(std::ostream& out, const GradcheckResult& result) { return out << result.message; }

}  // namespace gradsan
