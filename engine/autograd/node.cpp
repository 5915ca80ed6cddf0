#include "engine/autograd/node.hpp"

#include "engine/autograd/views.hpp"
#include "engine/core/errors.hpp"
#include "engine/core/state.hpp"
#include "engine/kernels/memory.hpp"
#include "engine/record/hooks.hpp"
#include "gradsan/ops.hpp"

namespace gradsan::detail {
namespace {

bool can_be_overwritten(const Tensor& x) {
  return !thread_state.grad_enabled && !x.requires_grad() && is_sole_owner(x) &&
         (x.is_contiguous() || is_dense(x.sizes(), x.strides()));
}

bool broadcasts_to(IntList sizes, IntList larger) {
  if (sizes.size() > larger.size()) return false;
  return std::equal(sizes.begin(), sizes.end(), larger.end() - sizes.size(),
                    [](int64_t size, int64_t large) { return size == large || size == 1; });
}

}  // namespace

/// A graph can be deeper than the stack, so nodes that die during a destructor wait in a list.
void destroy(Node* node) {
  static thread_local constinit Node* waiting = nullptr;
  static thread_local constinit bool destroying = false;
  node->next_to_destroy_ = std::exchange(waiting, node);
  if (destroying) return;
  destroying = true;
  while (Node* dying = waiting) {
    waiting = dying->next_to_destroy_;
    if (dying->trace_id != 0) record::node_dies(*dying);
    delete dying;
  }
  destroying = false;
}

void Node::seal() {
  static constinit std::atomic<std::uint64_t> count{0};
  sequence = count.fetch_add(1, std::memory_order_relaxed) + 1;
  where = current_site();
}

void Node::add_output(const Tensor& result, bool differentiable) {
  if (!result.defined()) {
    outputs.push_back({{}, DType::float64});
    return;
  }
  TensorImpl& tensor = impl(result);
  if (differentiable && is_floating(tensor.dtype)) {
    tensor.grad_fn = Ref<Node>::share(this);
    tensor.output = outputs.size();
    tensor.view_version = tensor.version->value;
  }
  outputs.push_back({tensor.sizes, tensor.dtype});
}

void Node::save(const Tensor& tensor, std::string_view name, SavedTensor::Role role, size_t index) {
  using Role = SavedTensor::Role;
  const TensorImpl& source = impl(tensor);
  if (source.version->inference) {
    fail_as(ErrorKind::other,
            {"a tensor made in inference mode cannot be saved for backward; clone it first"}, {tensor});
  }
  const bool is_result = role == Role::result;
  if (is_result && source.grad_fn.get() != this) role = Role::as_is;
  // A leaf and its views can be part of no cycle. They are kept themselves, so that backward sees `set_data`
  // as it does in PyTorch.
  const TensorImpl& root = source.base.defined() && source.grad_fn ? impl(source.base) : source;
  const bool on_leaf = root.wants_grad && !root.grad_fn && !is_result;
  const bool keeps_handle = source.number || on_leaf || role == Role::as_is;
  saved.push_back({keeps_handle && !is_result ? tensor : snapshot(tensor), source.version->value, name,
                   static_cast<std::uint32_t>(index), keeps_handle ? Role::as_is : role, is_result,
                   source.number});
  if (record::on() && !source.number) record::saves(saved.back(), tensor);
}

void Node::check(const SavedTensor& entry) const {
  if (!entry.tensor.defined()) {
    fail_as(ErrorKind::freed_graph,
            {"the tensors that this op saved were freed by the backward pass at ", describe(freed_by_),
             "; pass retain_graph to that call, or detach the value that is carried over"},
            {}, this);
  }
  const Version& version = *impl(entry.tensor).version;
  if (version.value != entry.version) {
    fail_as(ErrorKind::stale_saved,
            {"backward needs `", entry.name, "` (", entry.tensor, ") at version ", entry.version,
             ", but in-place writes moved it to version ", version.value, "; the last was `", version.last_op,
             "_` at ", describe(version.last_write)},
            {entry.tensor}, this);
  }
}

Tensor Node::unpack(const SavedTensor& entry) {
  check(entry);
  if (!thread_state.grad_enabled || entry.role == SavedTensor::Role::as_is) return entry.tensor;
  Edge edge = entry.is_result ? Edge{Ref<Node>::share(this), entry.index} : next[entry.index];
  Tensor result = snapshot(entry.tensor);
  impl(result).grad_fn = std::move(edge.node);
  impl(result).output = edge.output;
  return result;
}

void Node::free_saved() {
  if (saved.empty()) return;
  for (SavedTensor& entry : saved) {
    entry.frozen = {};
    entry.tensor = Tensor();
  }
  freed_by_ = current_site();
}

OutputHooks& Node::make_hooks() {
  if (!hooks) hooks = std::make_shared<OutputHooks>();
  return *hooks;
}

Accumulator& Accumulator::of(TensorImpl& tensor) {
  if (!tensor.accumulator) {
    auto made = Ref<Accumulator>::make();
    made->owner_ = &tensor;
    made->outputs.push_back({tensor.sizes, tensor.dtype});
    made->seal();
    tensor.accumulator = std::move(made);
  }
  return static_cast<Accumulator&>(*tensor.accumulator);
}

void Accumulator::run(Tensor* incoming, List<bool>, Tensor*) {
  if (incoming[0].defined()) add(incoming[0]);
}

void Accumulator::add(const Tensor& gradient) {
  const std::lock_guard lock(mutex_);
  if (owner_ == nullptr || !owner_->requires_grad()) return;
  if (grad_.defined()) {
    grad_ = thread_state.grad_enabled ? grad_ + gradient : grad_.add_(gradient);
  } else if (thread_state.grad_enabled) {
    grad_ = gradient.clone();
  } else {
    const bool adoptable = gradient.is_contiguous() && is_sole_owner(gradient) &&
                           gradient.storage_bytes() == gradient.numel() * element_size(gradient.dtype());
    grad_ = adoptable ? snapshot(gradient) : dense_copy(gradient, gradient.dtype());
  }
}

Tensor Accumulator::grad() {
  const std::lock_guard lock(mutex_);
  return grad_;
}

void Accumulator::set_grad(Tensor gradient) {
  const std::lock_guard lock(mutex_);
  std::swap(grad_, gradient);
}

void Accumulator::orphan() {
  Tensor dying;
  const std::lock_guard lock(mutex_);
  owner_ = nullptr;
  std::swap(grad_, dying);
}

Edge edge_of(const Tensor& x) {
  TensorImpl& tensor = impl(x);
  if (tensor.base.defined() && tensor.view_version != tensor.version->value) refresh_view(x);
  if (tensor.grad_fn) return {tensor.grad_fn, tensor.output};
  return tensor.wants_grad ? Edge{tensor.accumulator, 0} : Edge{};
}

Tensor fit_gradient(Tensor gradient, const Edge& edge, size_t input) {
  const Node::Output& output = edge.node->outputs[edge.output];
  if (gradient.sizes() != IntList(output.sizes)) {
    require(broadcasts_to(output.sizes, gradient.sizes()), "backward gave the gradient ", gradient,
            " for input ", input, " of sizes ", output.sizes);
    gradient = sum_to_size(gradient, output.sizes);
  }
  return gradient.dtype() == output.dtype ? std::move(gradient) : gradient.to(output.dtype);
}

Tensor add_gradients(const Tensor& sum, const Tensor& term) {
  if (!sum.defined()) return term;
  if (can_be_overwritten(sum)) return sum.add_(term);
  return can_be_overwritten(term) ? term.add_(sum) : sum + term;
}

}  // namespace gradsan::detail
