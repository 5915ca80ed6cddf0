#include "engine/autograd/pass.hpp"

#include "engine/core/errors.hpp"
#include "engine/core/state.hpp"
#include "engine/kernels/memory.hpp"
#include "engine/record/hooks.hpp"

namespace gradsan::detail {
namespace {

/// The nodes that a pass can reach, each after all nodes that send it a gradient. Passes in other threads
/// may share nodes, so nothing is stored in them.
class Schedule {
 public:
  struct Task {
    std::uint64_t sequence;
    Node* node;
    size_t first_gradient = 0;
    bool runs = true;
    bool captured = false;
  };

  explicit Schedule(List<Edge> roots) : table_(64) {
    for (const Edge& root : roots) discover(root.node.get());
    for (size_t i = 0; i < tasks.size(); ++i) {
      for (const Edge& edge : tasks[i].node->next) {
        if (edge.node) discover(edge.node.get());
      }
    }
    const auto is_later = [](const Task& a, const Task& b) { return a.sequence > b.sequence; };
    if (!std::is_sorted(tasks.begin(), tasks.end(), is_later))
      std::sort(tasks.begin(), tasks.end(), is_later);
    for (size_t i = 0; i < tasks.size(); ++i) {
      slot(tasks[i].node).task = i;
      tasks[i].first_gradient = std::exchange(gradient_count, gradient_count + tasks[i].node->outputs.size());
    }
  }

  /// Null if the pass does not reach the node.
  Task* find(const Node* node) {
    const Slot& found = slot(node);
    return found.node != nullptr ? &tasks[found.task] : nullptr;
  }

  /// Leaves out the nodes that lead to none of `inputs`.
  void restrict_to(List<Edge> inputs) {
    for (const Edge& input : inputs) {
      if (Task* task = find(input.node.get())) task->captured = true;
    }
    for (size_t i = tasks.size(); i-- > 0;) {
      const auto& next = tasks[i].node->next;
      tasks[i].runs = std::any_of(next.begin(), next.end(), [&](const Edge& edge) { return target(edge); });
    }
  }

  /// The task that wants the gradient along `edge`, or null.
  Task* target(const Edge& edge) {
    Task* task = edge.node ? find(edge.node.get()) : nullptr;
    return task != nullptr && (task->runs || task->captured) ? task : nullptr;
  }

  std::vector<Task> tasks;
  size_t gradient_count = 0;

 private:
  struct Slot {
    const Node* node = nullptr;
    size_t task = 0;
  };

  Slot& slot(const Node* node) {
    const size_t mask = table_.size() - 1;
    size_t index = (reinterpret_cast<std::uintptr_t>(node) * 0x9E3779B97F4A7C15ULL >> 32) & mask;
    while (table_[index].node != nullptr && table_[index].node != node) index = (index + 1) & mask;
    return table_[index];
  }

  void discover(Node* node) {
    Slot& found = slot(node);
    if (found.node != nullptr) return;
    found.node = node;
    tasks.push_back({node->sequence, node});
    if (2 * tasks.size() < table_.size()) return;
    table_.assign(4 * table_.size(), {});
    for (const Task& task : tasks) slot(task.node).node = task.node;
  }

  std::vector<Slot> table_;
};

class Pass {
 public:
  Pass(const PassRequest& request, List<Edge> roots, List<Edge> inputs)
      : request_(request),
        inputs_(inputs),
        schedule_(roots),
        gradients_(schedule_.gradient_count),
        results_(inputs.size()),
        event_(request) {
    if (!inputs.empty()) schedule_.restrict_to(inputs);
    if (record::attached && !record::muted && !thread_state.in_kernel) {
      std::vector<Node*> nodes;
      for (const Schedule::Task& task : schedule_.tasks) {
        if (task.runs) nodes.push_back(task.node);
      }
      event_.begin(roots, nodes);
    }
    for (size_t i = 0; i < roots.size(); ++i) send(request.seeds[i], roots[i], i);
  }

  std::vector<Tensor> run() {
    for (const Schedule::Task& task : schedule_.tasks) {
      if (!task.runs && !task.captured) continue;
      Tensor* incoming = &gradients_[task.first_gradient];
      if (task.node->hooks) run_hooks(*task.node, incoming);
      if (task.captured) capture(*task.node, incoming);
      if (task.runs) run_node(*task.node, incoming);
      std::fill_n(incoming, task.node->outputs.size(), Tensor());
    }
    event_.finish(results_);
    return std::move(results_);
  }

 private:
  void run_node(Node& node, Tensor* incoming) {
    Small<bool, 8> needed;
    for (const Edge& edge : node.next)
      needed.push_back(inputs_.empty() ? !!edge.node : !!schedule_.target(edge));
    Small<Tensor, 4> outgoing(node.next.size());
    if (event_) event_.enters(node, TensorList(incoming, node.outputs.size()));
    {
      // What a derivative computes belongs to the line of its op, and accumulating to the pass.
      const Override site(thread_state.site, node.next.empty() ? thread_state.site : &node.where);
      const Override op(thread_state.op, node.op_name());
      node.run(incoming, needed, outgoing.data());
      if (event_ && !outgoing.empty()) event_.leaves(node, outgoing);
      // Letting go of these first lets a gradient that was only passed on be added to in place.
      for (size_t i = 0; i < node.outputs.size(); ++i) incoming[i] = Tensor();
      for (size_t i = 0; i < outgoing.size(); ++i) {
        if (needed[i] && outgoing[i].defined()) send(std::move(outgoing[i]), node.next[i], i);
      }
    }
    if (!request_.retain_graph) node.free_saved();
  }

  void send(Tensor gradient, const Edge& edge, size_t position) {
    gradient = fit_gradient(std::move(gradient), edge, position);
    Tensor& sum = gradients_[schedule_.find(edge.node.get())->first_gradient + edge.output];
    sum = sum.defined() ? add_gradients(sum, gradient) : std::move(gradient);
  }

  void run_hooks(Node& node, Tensor* incoming) {
    const OutputHooks hooks = *node.hooks;  // A hook may remove itself.
    for (const OutputHooks::Registered& entry : hooks.hooks) {
      if (incoming[entry.output].defined()) run_hook(entry, incoming[entry.output]);
    }
    for (const OutputHooks::Retained& entry : hooks.retained) {
      if (incoming[entry.output].defined())
        static_cast<Accumulator&>(*entry.accumulator).add(incoming[entry.output]);
    }
  }

  void run_hook(const OutputHooks::Registered& entry, Tensor& gradient) {
    const Tensor before = event_ ? dense_copy(gradient, gradient.dtype()) : Tensor();
    Tensor replacement;
    {
      const UserCode user_code;
      replacement = entry.hook(gradient);
    }
    if (!replacement.defined()) replacement = gradient;
    const Override site(thread_state.site, &entry.where);
    require(replacement.sizes() == gradient.sizes() && replacement.dtype() == gradient.dtype(),
            "a hook replaced the gradient ", gradient, " by ", replacement);
    gradient = std::move(replacement);
    if (event_) event_.hook_ran(entry.trace_id, entry.where, before, gradient);
  }

  void capture(const Node& node, const Tensor* incoming) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (inputs_[i].node.get() == &node) results_[i] = incoming[inputs_[i].output];
    }
  }

  const PassRequest& request_;
  List<Edge> inputs_;
  Schedule schedule_;
  std::vector<Tensor> gradients_;
  std::vector<Tensor> results_;
  record::PassEvent event_;
};

Small<Edge, 2> edges_of(TensorList tensors, const char* what) {
  Small<Edge, 2> edges;
  for (const Tensor& tensor : tensors) {
    if (edges.push_back(edge_of(tensor)).node) continue;
    fail_as(ErrorKind::no_graph, {what, " ", edges.size() - 1, " does not require grad and has no graph"},
            {tensor});
  }
  return edges;
}

}  // namespace

std::vector<Tensor> run_pass(const PassRequest& request) {
  const Small<Edge, 2> roots = edges_of(request.roots, "output");
  const Small<Edge, 2> inputs = edges_of(request.inputs, "input");
  const Override grad_mode(thread_state.grad_enabled, request.create_graph);
  return Pass(request, roots, inputs).run();
}

}  // namespace gradsan::detail
