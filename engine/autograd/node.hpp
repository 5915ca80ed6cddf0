// The backward graph.
#pragma once

#include <memory>
#include <mutex>

#include "engine/core/tensor_impl.hpp"
#include "engine/record/frozen.hpp"

namespace gradsan::detail {

/// Where a gradient goes: to one output of a node, or nowhere.
struct Edge {
  Ref<Node> node;
  std::uint32_t output = 0;
};

struct SavedTensor {
  /// Whose history the tensor gets back when it is unpacked. Keeping that history in the tensor would make
  /// a cycle of references.
  enum class Role : std::uint8_t { as_is, input, result };

  Tensor tensor;  ///< Undefined once a pass has freed it.
  int64_t version = 0;
  std::string_view name;
  std::uint32_t index = 0;  ///< Of the input or the result.
  Role role = Role::as_is;
  bool is_result = false;
  bool is_number = false;
  Ref<Frozen> frozen;  ///< While recording, its bytes at saving.
};

class Accumulator;

/// What the user attached to the outputs of a node.
struct OutputHooks {
  struct Registered {
    std::uint32_t output;
    std::uint64_t key;
    Hook hook;
    CallSite where;
    TraceId trace_id = 0;
  };
  struct Retained {
    std::uint32_t output;
    Ref<Node> accumulator;
  };
  std::vector<Registered> hooks;
  std::vector<Retained> retained;
  std::uint64_t last_key = 0;
};

class Node : public Counted {
 public:
  struct Output {
    Shape sizes;
    DType dtype;
  };

  Node() = default;
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  virtual ~Node() = default;

  /// As PyTorch would call it: "MulBackward0".
  virtual std::string type() const = 0;
  /// As the user would call it: "mul".
  virtual std::string_view op_name() const = 0;
  /// Takes one gradient for each of `outputs` and sets one for each `needed` edge. Any may be undefined.
  virtual void run(Tensor* incoming, List<bool> needed, Tensor* outgoing) = 0;

  /// Places the node after every node that it has an edge to, so call it once the edges are there.
  void seal();
  /// Adds an output, and makes this node the history of `result` if it is `differentiable`.
  void add_output(const Tensor& result, bool differentiable);

  void save(const Tensor& tensor, std::string_view name, SavedTensor::Role role, size_t index);
  /// Throws Error if the tensor was freed, or written since it was saved.
  void check(const SavedTensor& entry) const;
  Tensor unpack(const SavedTensor& entry);
  void free_saved();
  OutputHooks& make_hooks();

  Small<Edge, 2> next;
  Small<Output, 1> outputs;
  Small<SavedTensor, 2> saved;
  std::shared_ptr<OutputHooks> hooks;
  std::uint64_t sequence = 0;
  CallSite where;
  TraceId trace_id = 0, trace_site = 0;

 private:
  friend void destroy(Node* node);
  CallSite freed_by_;
  Node* next_to_destroy_ = nullptr;
};

/// Holds `grad()`. It is the end of the graph for a leaf, and hangs on a node for `retain_grad()`.
class Accumulator final : public Node {
 public:
  /// Makes it if need be.
  static Accumulator& of(TensorImpl& tensor);

  std::string type() const override { return "AccumulateGrad"; }
  std::string_view op_name() const override { return "accumulate"; }
  void run(Tensor* incoming, List<bool> needed, Tensor* outgoing) override;

  void add(const Tensor& gradient);
  Tensor grad();
  void set_grad(Tensor gradient);
  /// The tensor is gone, so nobody can ask for its gradient.
  void orphan();
  /// Null for an orphan. Only the thread that holds the tensor can rely on it.
  TensorImpl* owner() const { return owner_; }

  std::string name;  ///< For a recording that starts later.

 private:
  std::recursive_mutex mutex_;
  TensorImpl* owner_ = nullptr;
  Tensor grad_;
};

/// Where the gradient of `x` goes. For a view this first catches up with writes to its base.
Edge edge_of(const Tensor& x);

/// Sums a gradient down to the sizes that `edge` expects and converts its type. The error for one that does
/// not fit names `input`.
Tensor fit_gradient(Tensor gradient, const Edge& edge, size_t input);

/// `sum + term`, in place where nobody can tell.
Tensor add_gradients(const Tensor& sum, const Tensor& term);

}  // namespace gradsan::detail
