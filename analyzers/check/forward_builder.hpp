// Links the ops of one custom Function's forward into steps. Autograd is off in there, so every use of a
// value counts, whatever `detach()` or `no_grad` say.
#pragma once

#include "analyzers/check/scope.hpp"
#include "analyzers/trace/tables.hpp"

namespace gradsan::check {

class ForwardBuilder {
 public:
  // `inputs` are the Function's operands as the program sees them.
  ForwardBuilder(const trace::Function& function, std::vector<Operand> inputs, const trace::Tables& tables);

  void add(const trace::Op& op);
  void add(const trace::Cut& cut);
  // Its ops do not show all that the forward computes.
  void obscure(const std::string& reason);
  // Obscures the forward if `ref` depends on an input.
  void obscure_if_linked(const TensorRef& ref, const std::string& reason);
  const StepPtr& finish(const trace::FunctionEnd& end);

  Id id() const { return step_->id; }
  const Scope& scope() const { return scope_; }

 private:
  Operand operand(const TensorRef& ref, Id moment) const;

  const trace::Tables& tables_;
  StepPtr step_;
  Scope scope_;
};

}  // namespace gradsan::check
