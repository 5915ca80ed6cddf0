// Calling an op: argument checks, then vmap, autograd and the recorder around its forward.
#include "engine/dispatch/call.hpp"

#include "engine/autograd/views.hpp"
#include "engine/dispatch/batching.hpp"
#include "engine/dispatch/op_node.hpp"
#include "engine/record/hooks.hpp"

namespace gradsan::detail {
namespace {

Results from_vector(std::vector<Tensor> tensors) {
  Results results;
  for (Tensor& tensor : tensors) results.push_back(std::move(tensor));
  return results;
}

Results compute(const Compute& function, Args args) {
  if (function.one == nullptr) return from_vector(function.many(args));
  Results results;
  results.push_back(function.one(args));
  return results;
}

bool aliases_an_argument(const TensorImpl& result, Values args) {
  for (const Value& arg : args) {
    for (const Tensor& tensor : arg.held_tensors()) {
      if (tensor.defined() && impl(tensor).storage.get() == result.storage.get()) return true;
    }
  }
  return false;
}

/// A forward that is written in other ops may hand back an input, or an expanded temporary.
void make_fresh(Tensor& result, Values args) {
  const TensorImpl& tensor = impl(result);
  const bool is_own =
      tensor.is_unique() && (tensor.storage->is_unique() || !aliases_an_argument(tensor, args));
  if (!is_own || tensor.number || (!tensor.contiguous && !is_dense(tensor.sizes, tensor.strides))) {
    result = dense_copy(result, tensor.dtype);
  }
}

void settle_aliasing(const Call& call, Results& results) {
  const Aliasing aliasing = call.op.aliasing;
  if (aliasing == Aliasing::temporary) return;
  const ViewOrigin origin = !thread_state.grad_enabled   ? ViewOrigin::no_grad
                            : aliasing == Aliasing::view ? ViewOrigin::ordinary
                                                         : ViewOrigin::one_of_many;
  for (Tensor& result : results) {
    if (aliasing != Aliasing::none) {
      mark_view(result, call.args[0].tensor(), origin);
    } else if (result.defined()) {
      make_fresh(result, call.args);
    }
  }
}

Results run_primitive(const Call& call) {
  const Op& op = call.op;
  Ref<OpNode> node;
  if (call.is_tracked()) {
    node = OpNode::make(op, call.args.data());
    node->save_inputs(call.args.data(), false);
  }
  record::OpEvent event(op, call.args, false, !!node);
  Results results = call.forward();
  settle_aliasing(call, results);
  if (node) {
    for (size_t i = 0; i < results.size(); ++i) {
      node->add_output(results[i], i >= 32 || (op.constant_results >> i & 1) == 0);
    }
    node->save_results(results);
  }
  event.finish(results, node && !node->is_unique() ? node.get() : nullptr);
  return results;
}

Results run(const Op& op, Values given, CallSite where) {
  const Entry entry(op.name(), where);
  const Call call(op, given);
  if (op.composite) return compute(op.composite, call.args.data());
  if (call.is_batched) return from_vector(call_batched(op, call.args));
  if (!thread_state.in_kernel) return run_primitive(call);
  Results results = call.forward();
  if (op.aliasing == Aliasing::none) settle_aliasing(call, results);
  return results;
}

}  // namespace

Call::Call(const Op& called, Values given) : op(called) {
  require(!op.name().empty(), "ops cannot run before main() starts");
  const Schema& schema = op.parsed();
  const size_t count = schema.params.size();
  require(given.size() <= count || schema.open_ended, "expected ", count, " arguments, got ", given.size());
  numbers_.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    const Param& param = schema.params[i];
    require(i < given.size() || param.has_default, "the argument `", param.name, "` is missing");
    const Value& value = i < given.size() ? given[i] : param.fallback;
    args.push_back(param.is_tensor || param.is_tensor_list ? checked(param, value) : value);
  }
}

Value Call::checked(const Param& param, const Value& value) {
  if (param.is_tensor_list) {
    for (const Tensor& tensor : value.tensors()) {
      require(tensor.defined() || param.optional, "a tensor in `", param.name, "` is undefined");
      if (tensor.defined()) inspect(tensor);
    }
    return value.tensors();
  }
  if (value.is_tensor()) {
    inspect(value.tensor());
    return value;
  }
  if (value.is_number()) return numbers_.push_back(as_tensor(value));
  require(!value.tensor().defined() && param.optional, "the tensor `", param.name, "` is undefined");
  return value;
}

void Call::inspect(const Tensor& tensor) {
  TensorImpl& operand = impl(tensor);
  operand.check_bounds();
  is_batched = is_batched || operand.is_batched();
  requires_grad = requires_grad || operand.requires_grad();
}

Results Call::forward() const {
  const Override in_kernel(thread_state.in_kernel, true);
  return compute(op.forward, args.data());
}

Tensor Op::operator()(Values args, CallSite where) const {
  Results results = run(*this, args, where);
  return results.empty() ? Tensor() : std::move(results[0]);
}

std::vector<Tensor> Op::all(Values args, CallSite where) const {
  Results results = run(*this, args, where);
  return {std::make_move_iterator(results.begin()), std::make_move_iterator(results.end())};
}

}  // namespace gradsan::detail
