// The arguments of one call, checked against the schema.
#pragma once

#include "engine/core/tensor_impl.hpp"
#include "engine/dispatch/schema.hpp"

namespace gradsan::detail {

using Results = Small<Tensor, 2>;

class Call {
 public:
  Call(const Op& called, Values given);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  /// Runs a primitive's forward.
  Results forward() const;
  bool is_tracked() const { return requires_grad && thread_state.grad_enabled && op.differentiable(); }

  const Op& op;
  Small<Value, 8> args;
  bool requires_grad = false;
  bool is_batched = false;

 private:
  void inspect(const Tensor& tensor);
  Value checked(const Param& param, const Value& value);

  Small<Tensor, 8> numbers_;
};

}  // namespace gradsan::detail
