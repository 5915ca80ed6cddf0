// Optimizers. They update as PyTorch's do, and the trace shows their steps.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan {

class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Updates each parameter that has a gradient.
  void step(CallSite where = {});
  /// Clears the gradients.
  void zero_grad(CallSite where = {});
  const std::vector<Tensor>& parameters() const { return parameters_; }

 protected:
  /// `type` names the optimizer in reports. The parameters must be leaves.
  Optimizer(std::string type, std::vector<Tensor> parameters, CallSite where);
  /// Writes to `parameter`, which is number `index`. It runs without grad mode.
  virtual void update(std::size_t index, const Tensor& parameter, const Tensor& gradient) = 0;

 private:
  std::string type_;
  std::vector<Tensor> parameters_;
  CallSite made_;
  std::uint64_t trace_id_ = 0;
};

struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
};

class Sgd final : public Optimizer {
 public:
  explicit Sgd(std::vector<Tensor> parameters, SgdOptions options = {}, CallSite where = {});
  SgdOptions options;  ///< May change between steps.

 private:
  void update(std::size_t index, const Tensor& parameter, const Tensor& gradient) override;
  std::vector<Tensor> velocities_;
};

struct AdamOptions {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;  ///< Decoupled from the gradient, as in AdamW.
};

class Adam final : public Optimizer {
 public:
  explicit Adam(std::vector<Tensor> parameters, AdamOptions options = {}, CallSite where = {});
  AdamOptions options;  ///< May change between steps.

 private:
  struct Moments {
    Tensor first, second;
    double steps = 0;
  };
  void update(std::size_t index, const Tensor& parameter, const Tensor& gradient) override;
  std::vector<Moments> moments_;
};

}  // namespace gradsan
