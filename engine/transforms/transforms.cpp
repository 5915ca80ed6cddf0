#include "gradsan/transforms.hpp"

#include <unordered_set>

#include "engine/autograd/node.hpp"
#include "engine/dispatch/batching.hpp"
#include "engine/record/hooks.hpp"
#include "gradsan/autograd.hpp"

namespace gradsan::detail {
namespace {

/// A running vmap. Those of one thread form a list, from the innermost outwards.
class VmapScope {
 public:
  VmapScope(int64_t batch, TensorList inputs, List<std::optional<int64_t>> in_dims)
      : level{++levels_started, batch},
        outer(std::exchange(innermost, this)),
        recorded_(record::on() && record::vmap(batch, inputs, in_dims)) {}
  VmapScope(const VmapScope&) = delete;
  VmapScope& operator=(const VmapScope&) = delete;
  ~VmapScope() {
    innermost = outer;
    if (recorded_) record::vmap_end();
  }

  static inline thread_local constinit const VmapScope* innermost = nullptr;
  const Level level;
  const VmapScope* const outer;

 private:
  static inline constinit std::atomic<std::uint64_t> levels_started{0};
  bool recorded_;
};

int64_t common_batch(TensorList inputs, List<std::optional<int64_t>> in_dims) {
  require(in_dims.size() == inputs.size(), "got ", in_dims.size(), " in_dims for ", inputs.size(),
          " arguments");
  std::optional<int64_t> batch;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!in_dims[i]) continue;
    const int64_t size = inputs[i].size(*in_dims[i]);
    require(batch.value_or(size) == size, "the mapped dimensions differ in size: ", batch.value_or(0),
            " and ", size);
    batch = size;
  }
  require(batch.has_value(), "no argument is mapped");
  return *batch;
}

Tensor moved(const Tensor& x, int64_t from, int64_t to) { return from == to ? x : x.movedim(from, to); }

/// Makes `x` a sample of every running vmap, so that each sample can have a gradient of its own.
Tensor at_every_level(const Tensor& x, const VmapScope* scope) {
  if (scope == nullptr) return x;
  const Level& level = scope->level;
  return batched(at_every_level(with_batch(x, level.id, level.batch), scope->outer), level.id);
}

bool depends_on_other_leaves(const Tensor& output, const Tensor& input) {
  const Node* own = impl(input).physical().accumulator.get();
  const Edge root = edge_of(impl(output).physical().handle());
  std::vector<const Node*> waiting{root.node.get()};
  std::unordered_set<const Node*> seen;
  while (!waiting.empty()) {
    const Node* node = waiting.back();
    waiting.pop_back();
    if (node == nullptr || node == own || !seen.insert(node).second) continue;
    if (node->next.empty()) return true;
    for (const Edge& edge : node->next) waiting.push_back(edge.node.get());
  }
  return false;
}

std::vector<Tensor> call_user(const ListFunction& f, TensorList inputs) {
  const UserCode user_code;
  return f(inputs);
}

}  // namespace

std::vector<Tensor> run_vmap(const ListFunction& f, TensorList inputs, List<std::optional<int64_t>> in_dims,
                             int64_t out_dim, CallSite where) {
  const Entry entry("vmap", where);
  const std::vector<std::optional<int64_t>> all_first(inputs.size(), 0);
  if (in_dims.empty()) in_dims = all_first;
  const VmapScope scope(common_batch(inputs, in_dims), inputs, in_dims);
  std::vector<Tensor> samples = inputs.vec();
  for (size_t i = 0; i < samples.size(); ++i) {
    if (in_dims[i]) samples[i] = batched(moved(samples[i], *in_dims[i], 0), scope.level.id);
  }
  std::vector<Tensor> results = call_user(f, samples);
  for (Tensor& result : results)
    result = moved(with_batch(result, scope.level.id, scope.level.batch), 0, out_dim);
  return results;
}

Tensor run_grad(const ListFunction& f, TensorList inputs, size_t argument, CallSite where) {
  const Entry entry("grad", where);
  require(argument < inputs.size(), "there is no argument number ", argument, " among ", inputs.size());
  std::vector<Tensor> arguments = inputs.vec();
  // A copy of its own, so that other uses of the same tensor inside `f` do not count.
  const Tensor variable = arguments[argument] =
      at_every_level(inputs[argument], VmapScope::innermost).clone();
  variable.requires_grad_();
  const bool outer_grad_mode = is_grad_enabled();
  const GradMode grad_mode(true);
  const std::vector<Tensor> outputs = call_user(f, arguments);
  require(outputs.size() == 1 && outputs[0].numel() == 1, "the function must return one element, not ",
          outputs);
  Tensor gradient;
  if (outputs[0].requires_grad()) {
    const bool differentiable = outer_grad_mode && depends_on_other_leaves(outputs[0], variable);
    gradient = grad(outputs, {variable}, {},
                    {.retain_graph = true, .create_graph = differentiable, .allow_unused = true})[0];
  }
  return gradient.defined() ? gradient : zeros_like(variable);
}

}  // namespace gradsan::detail
