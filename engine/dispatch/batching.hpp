// Ops under vmap. A batched tensor is a wrapper that shows one sample; ops unwrap it, level by level, and
// run on the whole batch. Autograd and the recorder lie below that and see ordinary tensors only.
#pragma once

#include "engine/core/tensor_impl.hpp"
#include "engine/dispatch/op.hpp"

namespace gradsan::detail {

/// The innermost vmap that some tensors belong to. Ids grow inwards, and 0 is none.
struct Level {
  void include(TensorList tensors);
  std::uint64_t id = 0;
  int64_t batch = 0;
};

/// Wraps a tensor whose dimension 0 is the batch.
Tensor batched(const Tensor& whole, std::uint64_t level);
/// Unwraps `x`, or expands it to the batch if it does not belong to the level.
Tensor with_batch(const Tensor& x, std::uint64_t level, int64_t batch);
/// One sample of those tensors that belong to the level, and the others as they are.
std::vector<Tensor> sample_of(TensorList tensors, std::uint64_t level, int64_t sample);
std::vector<Tensor> stack_samples(int64_t batch, const std::function<std::vector<Tensor>(int64_t)>& compute);

std::vector<Tensor> call_batched(const Op& op, Values args);
void write_batched(const Op& op, Values args);

}  // namespace gradsan::detail
