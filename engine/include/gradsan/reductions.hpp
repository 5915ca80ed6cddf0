// Reductions, running totals, sorting and distances. An empty `dims` means every dimension.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan {

/// Chosen elements, and where they were along the dimension.
struct Selection {
  Tensor values, indices;
};

// Extremes. Those that return a Tensor share the gradient between ties; a Selection gives it to the first.
Tensor amax(const Tensor& x, IntList dims = {}, bool keepdim = false, CallSite where = {});
Tensor amin(const Tensor& x, IntList dims = {}, bool keepdim = false, CallSite where = {});
Tensor max(const Tensor& x, CallSite where = {});
Tensor min(const Tensor& x, CallSite where = {});
Selection max(const Tensor& x, std::int64_t dim, bool keepdim = false, CallSite where = {});
Selection min(const Tensor& x, std::int64_t dim, bool keepdim = false, CallSite where = {});
Tensor argmax(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false,
              CallSite where = {});
Tensor argmin(const Tensor& x, std::optional<std::int64_t> dim = {}, bool keepdim = false,
              CallSite where = {});

// Sorting. NaN counts as the largest value.
Selection sort(const Tensor& x, std::int64_t dim = -1, bool descending = false, CallSite where = {});
Selection topk(const Tensor& x, std::int64_t k, std::int64_t dim = -1, bool largest = true,
               CallSite where = {});
Selection kthvalue(const Tensor& x, std::int64_t k, std::int64_t dim = -1, bool keepdim = false,
                   CallSite where = {});
Selection median(const Tensor& x, std::int64_t dim, bool keepdim = false, CallSite where = {});

// Counting.
Tensor all(const Tensor& x, IntList dims = {}, bool keepdim = false, CallSite where = {});
Tensor any(const Tensor& x, IntList dims = {}, bool keepdim = false, CallSite where = {});
Tensor bincount(const Tensor& x, const Tensor& weights = {}, std::int64_t minlength = 0, CallSite where = {});
Tensor histc(const Tensor& x, std::int64_t bins = 100, double low = 0, double high = 0, CallSite where = {});

// Statistics.
Tensor prod(const Tensor& x, CallSite where = {});
Tensor prod(const Tensor& x, std::int64_t dim, bool keepdim = false, CallSite where = {});
Tensor var(const Tensor& x, IntList dims = {}, double correction = 1, bool keepdim = false,
           CallSite where = {});
/// PyTorch's `std`.
Tensor stddev(const Tensor& x, IntList dims = {}, double correction = 1, bool keepdim = false,
              CallSite where = {});
Tensor logsumexp(const Tensor& x, IntList dims = {}, bool keepdim = false, CallSite where = {});

// Running totals.
Tensor cumsum(const Tensor& x, std::int64_t dim, CallSite where = {});
Tensor cumprod(const Tensor& x, std::int64_t dim, CallSite where = {});
Tensor logcumsumexp(const Tensor& x, std::int64_t dim, CallSite where = {});
Selection cummax(const Tensor& x, std::int64_t dim, CallSite where = {});
Selection cummin(const Tensor& x, std::int64_t dim, CallSite where = {});

// Norms and distances.
Tensor vector_norm(const Tensor& x, double order = 2, IntList dims = {}, bool keepdim = false,
                   CallSite where = {});
/// The distance from each row of `a` to each row of `b`.
Tensor cdist(const Tensor& a, const Tensor& b, double order = 2, CallSite where = {});
/// The distances between the rows of `x`, above the diagonal.
Tensor pdist(const Tensor& x, double order = 2, CallSite where = {});

}  // namespace gradsan
