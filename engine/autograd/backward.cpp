// The two ways to start a backward pass.
#include "engine/autograd/pass.hpp"
#include "engine/dispatch/batching.hpp"
#include "gradsan/autograd.hpp"

namespace gradsan {
using namespace detail;
namespace {

std::vector<Tensor> make_seeds(TensorList outputs, TensorList given) {
  require(!outputs.empty(), "expected at least one output");
  require(given.empty() || given.size() == outputs.size(), "got ", given.size(), " gradients for ",
          outputs.size(), " outputs");
  std::vector<Tensor> seeds;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    if (!given.empty() && given[i].defined()) {
      require(given[i].sizes() == output.sizes(), "the gradient ", given[i], " does not match the output ",
              output);
      seeds.push_back(given[i]);
    } else {
      require(output.numel() == 1, "the output ", output,
              " is no scalar, so it needs a gradient to start from");
      copy_elements(seeds.emplace_back(uninitialized(output.sizes(), output.dtype())), as_tensor(1.0));
    }
  }
  return seeds;
}

PassRequest make_request(TensorList roots, TensorList seeds, TensorList inputs,
                         const BackwardOptions& options) {
  return {roots, seeds, inputs, options.retain_graph.value_or(options.create_graph), options.create_graph};
}

std::vector<Tensor> unwrap(TensorList tensors, std::uint64_t level, int64_t batch) {
  std::vector<Tensor> result;
  for (const Tensor& tensor : tensors) result.push_back(with_batch(tensor, level, batch));
  return result;
}

std::vector<Tensor> gradients_under_vmap(const PassRequest& request);

/// Samples do not mix, so one pass over the whole batch gives each mapped input its own gradient.
std::vector<Tensor> whole_batch_at_once(PassRequest request, std::uint64_t level, int64_t batch) {
  const std::vector<Tensor> roots = unwrap(request.roots, level, batch);
  const std::vector<Tensor> seeds = unwrap(request.seeds, level, batch);
  const std::vector<Tensor> inputs = unwrap(request.inputs, level, batch);
  std::vector<Tensor> results =
      gradients_under_vmap({roots, seeds, inputs, request.retain_graph, request.create_graph});
  for (Tensor& result : results) {
    if (result.defined()) result = batched(result, level);
  }
  return results;
}

/// An input that the samples share would get the sum of their gradients, so each takes a pass of its own.
std::vector<Tensor> sample_by_sample(const PassRequest& request, std::uint64_t level, int64_t batch) {
  require(batch > 0, "cannot differentiate by a tensor that an empty batch shares");
  std::vector<Tensor> inputs;
  for (const Tensor& input : request.inputs) {
    inputs.push_back(impl(input).level == level ? impl(input).unbatched : input);
  }
  std::vector<std::vector<Tensor>> columns(inputs.size());
  for (int64_t sample = 0; sample < batch; ++sample) {
    const GradMode grad_mode(true);
    const std::vector<Tensor> roots = sample_of(request.roots, level, sample);
    const std::vector<Tensor> seeds = sample_of(request.seeds, level, sample);
    const std::vector<Tensor> found = gradients_under_vmap(
        {roots, seeds, inputs, request.retain_graph || sample + 1 < batch, request.create_graph});
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!found[i].defined()) continue;
      columns[i].push_back(inputs[i].is_same(request.inputs[i]) ? found[i] : found[i].select(0, sample));
    }
  }
  std::vector<Tensor> results;
  results.reserve(columns.size());
  for (const auto& column : columns)
    results.push_back(column.empty() ? Tensor() : batched(stack(column), level));
  return results;
}

std::vector<Tensor> gradients_under_vmap(const PassRequest& request) {
  Level level;
  for (const TensorList tensors : {request.roots, request.seeds, request.inputs}) level.include(tensors);
  if (level.id == 0) return run_pass(request);
  const bool all_mapped = std::all_of(request.inputs.begin(), request.inputs.end(),
                                      [&](const Tensor& input) { return impl(input).level == level.id; });
  const GradMode grad_mode(true);
  return (all_mapped ? whole_batch_at_once(request, level.id, level.batch)
                     : sample_by_sample(request, level.id, level.batch));
}

}  // namespace

void backward(TensorList outputs, TensorList grad_outputs, BackwardOptions options, CallSite where) {
  const Entry entry("backward", where);
  const std::vector<Tensor> seeds = make_seeds(outputs, grad_outputs);
  Level level;
  level.include(outputs);
  level.include(seeds);
  require(level.id == 0, "under vmap the samples cannot share one grad(); use grad(f) there");
  run_pass(make_request(outputs, seeds, {}, options));
}

std::vector<Tensor> grad(TensorList outputs, TensorList inputs, TensorList grad_outputs,
                         BackwardOptions options, CallSite where) {
  const Entry entry("grad", where);
  require(!inputs.empty(), "expected at least one input");
  const std::vector<Tensor> seeds = make_seeds(outputs, grad_outputs);
  std::vector<Tensor> results = gradients_under_vmap(make_request(outputs, seeds, inputs, options));
  for (size_t i = 0; i < results.size() && !options.allow_unused; ++i) {
    if (results[i].defined()) continue;
    fail_as(ErrorKind::other,
            {"the outputs do not depend on input ", i, "; pass allow_unused if that is meant"}, {inputs[i]});
  }
  return results;
}

}  // namespace gradsan
