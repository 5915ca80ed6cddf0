// Ops that pick, place and reorder elements. All return a new tensor, except those that end in `_`.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan {

// By one index for each element. `reduce` is "sum", "prod", "mean", "amax" or "amin".
Tensor scatter(const Tensor& x, std::int64_t dim, const Tensor& index, Operand source);
Tensor scatter_(const Tensor& x, std::int64_t dim, const Tensor& index, Operand source);
Tensor scatter_add_(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                    CallSite where = {});
Tensor scatter_reduce(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                      std::string_view reduce, bool include_self = true, CallSite where = {});
Tensor take(const Tensor& x, const Tensor& index, CallSite where = {});

// By one index for each slice.
Tensor index_select(const Tensor& x, std::int64_t dim, const Tensor& index, CallSite where = {});
Tensor index_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                 CallSite where = {});
Tensor index_add_(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                  CallSite where = {});
Tensor index_copy(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                  CallSite where = {});
Tensor index_fill(const Tensor& x, std::int64_t dim, const Tensor& index, Operand value);

// By a mask.
Tensor masked_select(const Tensor& x, const Tensor& mask, CallSite where = {});
Tensor masked_scatter(const Tensor& x, const Tensor& mask, const Tensor& source, CallSite where = {});
Tensor tril(const Tensor& x, std::int64_t diagonal = 0, CallSite where = {});
Tensor triu(const Tensor& x, std::int64_t diagonal = 0, CallSite where = {});

// By position.
Tensor flip(const Tensor& x, IntList dims, CallSite where = {});
Tensor roll(const Tensor& x, IntList shifts, IntList dims = {}, CallSite where = {});
Tensor repeat(const Tensor& x, IntList repeats, CallSite where = {});
Tensor diag_embed(const Tensor& x, std::int64_t offset = 0, CallSite where = {});
Tensor pixel_shuffle(const Tensor& x, std::int64_t factor, CallSite where = {});
Tensor pixel_unshuffle(const Tensor& x, std::int64_t factor, CallSite where = {});

// `padding` has a pair (before, after) for each dimension, starting with the last. A negative one crops.
Tensor constant_pad(const Tensor& x, IntList padding, double value = 0, CallSite where = {});
Tensor reflection_pad(const Tensor& x, IntList padding, CallSite where = {});
Tensor replication_pad(const Tensor& x, IntList padding, CallSite where = {});

}  // namespace gradsan
