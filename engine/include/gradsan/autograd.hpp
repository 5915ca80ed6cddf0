// Grad modes, gradients of several tensors, and custom functions.
#pragma once

#include <memory>

#include "gradsan/tensor.hpp"

namespace gradsan {

bool is_grad_enabled();

/// Turns the building of graphs on or off in this thread, until the end of the scope.
class GradMode {
 public:
  explicit GradMode(bool enabled, CallSite where = {});
  GradMode(const GradMode&) = delete;
  GradMode& operator=(const GradMode&) = delete;
  ~GradMode();

 private:
  bool previous_;
};

struct NoGrad : GradMode {
  explicit NoGrad(CallSite where = {}) : GradMode(false, where) {}
};

/// Like NoGrad, and tensors made in the scope can later be neither saved for backward nor written.
class InferenceMode {
 public:
  explicit InferenceMode(CallSite where = {});
  ~InferenceMode();

 private:
  NoGrad no_grad_;
  bool previous_;
};

/// Adds the gradients of `outputs` to `grad()` of every leaf that they depend on. `grad_outputs` may be
/// left out for outputs of one element.
void backward(TensorList outputs, TensorList grad_outputs = {}, BackwardOptions options = {},
              CallSite where = {});

/// Returns the gradients of `outputs` with respect to `inputs`, and accumulates nothing.
std::vector<Tensor> grad(TensorList outputs, TensorList inputs, TensorList grad_outputs = {},
                         BackwardOptions options = {}, CallSite where = {});

/// What a custom function's forward passes on to its backward.
class Context {
 public:
  virtual ~Context() = default;
  virtual void save_for_backward(TensorList tensors) = 0;
  /// In backward: a saved tensor. Throws if it was written since, or freed by an earlier pass.
  virtual Tensor saved(std::size_t index) = 0;
  virtual bool needs_input_grad(std::size_t index) const = 0;
  /// In forward: declares that an input was written in place. It must also be returned.
  virtual void mark_dirty(const Tensor& input) = 0;
  virtual void mark_non_differentiable(const Tensor& output) = 0;
};

/// An op with a backward of your own. Forward runs without grad mode. Backward takes one gradient for each
/// output and returns one for each input.
class Function {
 public:
  /// Any callable `(Context&, TensorList)` that returns a Tensor or a std::vector<Tensor>.
  struct Step {
    template <class F>
      requires std::is_invocable_v<F&, Context&, TensorList>
    Step(F step, CallSite here = {})
        : run([step = std::move(step)](Context& context, TensorList tensors) mutable {
            return std::vector<Tensor>{step(context, tensors)};
          }),
          where(here) {}
    std::function<std::vector<Tensor>(Context&, TensorList)> run;
    CallSite where;
  };

  Function(std::string name, Step forward, Step backward);

  std::vector<Tensor> apply(TensorList inputs, CallSite where = {}) const;
  /// For functions with one output.
  Tensor operator()(const Tensor& x, CallSite where = {}) const;
  Tensor operator()(const Tensor& a, const Tensor& b, CallSite where = {}) const;

 private:
  friend class FunctionNode;
  struct Definition {
    std::string name;
    Step forward, backward;
  };
  std::shared_ptr<const Definition> definition_;
};

}  // namespace gradsan
