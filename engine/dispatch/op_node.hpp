// The node that a primitive op leaves in the graph.
#pragma once

#include "engine/autograd/node.hpp"
#include "engine/dispatch/schema.hpp"

namespace gradsan::detail {

/// It has one edge for each tensor among the arguments, in their order, with lists flattened.
class OpNode final : public Node {
 public:
  OpNode(const Op& op, Args args);
  static Ref<OpNode> make(const Op& op, Args args) { return Ref<OpNode>::make(op, args); }

  /// With `copy_self`, the first argument is about to be overwritten, so a clone of it is saved.
  void save_inputs(Args args, bool copy_self);
  void save_results(TensorList results);

  std::string type() const override;
  std::string_view op_name() const override { return op_.name(); }
  void run(Tensor* incoming, List<bool> needed, Tensor* outgoing) override;

 private:
  friend class Backward;
  struct Input {
    std::uint32_t first_number;  ///< In `numbers_`: its sizes, then its strides and offset if they are saved.
    std::uint8_t arg, rank;
    DType dtype;
  };
  void add_input(const Tensor& tensor, size_t arg);
  Value keep(const Value& value);
  bool is_wanted(const SaveRule& rule) const {
    return rule.wanted_by == ~0U || (rule.wanted_by & args_needing_grad_) != 0;
  }
  /// The edge of a tensor argument, or `next.size()`.
  size_t edge_index(size_t arg, size_t item) const;
  const Input& input(size_t arg, size_t item) const;

  const Op& op_;
  std::uint32_t args_needing_grad_ = 0;
  /// Arguments other than tensors; lists and strings point into `numbers_`. In the place of a tensor
  /// argument stands the index of its first edge.
  Small<Value, 3> args_;
  Small<Input, 2> inputs_;
  Small<int64_t, 6> numbers_;
};

}  // namespace gradsan::detail
