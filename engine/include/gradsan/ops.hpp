// Factories, elementwise math, sums, matrix products and joins. Names and semantics follow PyTorch.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan {

// Factories.
/// A float64 vector.
Tensor tensor(List<double> values, CallSite where = {});
/// `values` in row-major order.
Tensor tensor(List<double> values, IntList sizes, DType dtype = DType::float64, CallSite where = {});
/// An int64 vector.
Tensor int_tensor(IntList values, CallSite where = {});
/// A 0-d tensor.
Tensor scalar_tensor(Operand value, DType dtype = DType::float64);
Tensor empty(IntList sizes, DType dtype = DType::float64, CallSite where = {});
Tensor empty_strided(IntList sizes, IntList strides, DType dtype = DType::float64, CallSite where = {});
Tensor zeros(IntList sizes, DType dtype = DType::float64, CallSite where = {});
Tensor ones(IntList sizes, DType dtype = DType::float64, CallSite where = {});
Tensor full(IntList sizes, Operand value, DType dtype = DType::float64);
Tensor empty_like(const Tensor& x, CallSite where = {});
Tensor zeros_like(const Tensor& x, CallSite where = {});
Tensor ones_like(const Tensor& x, CallSite where = {});
Tensor full_like(const Tensor& x, Operand value);
Tensor eye(std::int64_t size, DType dtype = DType::float64, CallSite where = {});
/// int64 if every argument is an integer, else float64.
Tensor arange(Operand end);
Tensor arange(Operand start, Operand end, Operand step = 1);
Tensor linspace(double start, double end, std::int64_t steps, DType dtype = DType::float64,
                CallSite where = {});

// Random numbers, from one generator that all threads share.
void manual_seed(std::uint64_t seed);
Tensor rand(IntList sizes, DType dtype = DType::float64, CallSite where = {});
Tensor randn(IntList sizes, DType dtype = DType::float64, CallSite where = {});
Tensor randint(std::int64_t low, std::int64_t high, IntList sizes, CallSite where = {});
Tensor randperm(std::int64_t count, CallSite where = {});
Tensor rand_like(const Tensor& x, CallSite where = {});
Tensor randn_like(const Tensor& x, CallSite where = {});

// Elementwise, one input.
Tensor abs(const Tensor& x, CallSite where = {});
Tensor acos(const Tensor& x, CallSite where = {});
Tensor acosh(const Tensor& x, CallSite where = {});
Tensor asin(const Tensor& x, CallSite where = {});
Tensor asinh(const Tensor& x, CallSite where = {});
Tensor atan(const Tensor& x, CallSite where = {});
Tensor atanh(const Tensor& x, CallSite where = {});
Tensor ceil(const Tensor& x, CallSite where = {});
Tensor cos(const Tensor& x, CallSite where = {});
Tensor cosh(const Tensor& x, CallSite where = {});
Tensor erf(const Tensor& x, CallSite where = {});
Tensor erfc(const Tensor& x, CallSite where = {});
Tensor exp(const Tensor& x, CallSite where = {});
Tensor exp2(const Tensor& x, CallSite where = {});
Tensor expm1(const Tensor& x, CallSite where = {});
Tensor floor(const Tensor& x, CallSite where = {});
Tensor log(const Tensor& x, CallSite where = {});
Tensor log10(const Tensor& x, CallSite where = {});
Tensor log1p(const Tensor& x, CallSite where = {});
Tensor log2(const Tensor& x, CallSite where = {});
Tensor neg(const Tensor& x, CallSite where = {});
Tensor reciprocal(const Tensor& x, CallSite where = {});
Tensor relu(const Tensor& x, CallSite where = {});
Tensor round(const Tensor& x, CallSite where = {});
Tensor rsqrt(const Tensor& x, CallSite where = {});
Tensor sigmoid(const Tensor& x, CallSite where = {});
Tensor sign(const Tensor& x, CallSite where = {});
Tensor sin(const Tensor& x, CallSite where = {});
Tensor sinh(const Tensor& x, CallSite where = {});
Tensor sqrt(const Tensor& x, CallSite where = {});
Tensor square(const Tensor& x, CallSite where = {});
Tensor tan(const Tensor& x, CallSite where = {});
Tensor tanh(const Tensor& x, CallSite where = {});
Tensor trunc(const Tensor& x, CallSite where = {});
Tensor isfinite(const Tensor& x, CallSite where = {});
Tensor isinf(const Tensor& x, CallSite where = {});
Tensor isnan(const Tensor& x, CallSite where = {});
Tensor logical_not(const Tensor& x, CallSite where = {});
Tensor bitwise_not(const Tensor& x, CallSite where = {});

// Elementwise, with broadcasting and type promotion.
Tensor operator-(Operand x);
Tensor operator~(Operand x);
Tensor operator+(Operand a, Operand b);
Tensor operator-(Operand a, Operand b);
Tensor operator*(Operand a, Operand b);
Tensor operator/(Operand a, Operand b);
Tensor operator==(Operand a, Operand b);
Tensor operator!=(Operand a, Operand b);
Tensor operator<(Operand a, Operand b);
Tensor operator<=(Operand a, Operand b);
Tensor operator>(Operand a, Operand b);
Tensor operator>=(Operand a, Operand b);
Tensor operator&(Operand a, Operand b);
Tensor operator|(Operand a, Operand b);
Tensor operator^(Operand a, Operand b);
Tensor pow(Operand a, Operand b);
Tensor atan2(Operand a, Operand b);
Tensor maximum(Operand a, Operand b);
Tensor minimum(Operand a, Operand b);
Tensor floor_divide(Operand a, Operand b);
Tensor remainder(Operand a, Operand b);
Tensor fmod(Operand a, Operand b);
Tensor logical_and(Operand a, Operand b);
Tensor logical_or(Operand a, Operand b);
Tensor logical_xor(Operand a, Operand b);
Tensor clamp(const Tensor& x, std::optional<Operand> low, std::optional<Operand> high, CallSite where = {});
Tensor lerp(const Tensor& start, const Tensor& end, Operand weight);
Tensor where(const Tensor& condition, Operand a, Operand b);
Tensor masked_fill(const Tensor& x, const Tensor& mask, Operand value);

// Sums. An empty `dims` means every dimension.
Tensor sum(const Tensor& x, CallSite where = {});
Tensor sum(const Tensor& x, IntList dims, bool keepdim = false, CallSite where = {});
Tensor mean(const Tensor& x, CallSite where = {});
Tensor mean(const Tensor& x, IntList dims, bool keepdim = false, CallSite where = {});
/// Undoes broadcasting: sums `x` down to `sizes`.
Tensor sum_to_size(const Tensor& x, IntList sizes, CallSite where = {});

// Matrix products.
Tensor matmul(const Tensor& a, const Tensor& b, CallSite where = {});
Tensor mm(const Tensor& a, const Tensor& b, CallSite where = {});
Tensor bmm(const Tensor& a, const Tensor& b, CallSite where = {});
Tensor mv(const Tensor& matrix, const Tensor& vector, CallSite where = {});
Tensor dot(const Tensor& a, const Tensor& b, CallSite where = {});
Tensor addmm(const Tensor& bias, const Tensor& a, const Tensor& b, double beta = 1, double alpha = 1,
             CallSite where = {});
/// `x` times the transpose of `weight`, plus `bias` if it is defined.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, CallSite where = {});

// Joining and moving elements.
Tensor cat(TensorList tensors, std::int64_t dim = 0, CallSite where = {});
Tensor stack(TensorList tensors, std::int64_t dim = 0, CallSite where = {});
Tensor nonzero(const Tensor& x, CallSite where = {});
Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index, CallSite where = {});
Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                   CallSite where = {});
/// Copies of `x` in which the named view holds `source`.
Tensor select_scatter(const Tensor& x, const Tensor& source, std::int64_t dim, std::int64_t index,
                      CallSite where = {});
Tensor slice_scatter(const Tensor& x, const Tensor& source, std::int64_t dim, std::int64_t start,
                     std::int64_t end, std::int64_t step = 1, CallSite where = {});
Tensor as_strided_scatter(const Tensor& x, const Tensor& source, IntList sizes, IntList strides,
                          std::optional<std::int64_t> offset = {}, CallSite where = {});

/// Threads for large ops. The default is OMP_NUM_THREADS, else the processors that the process may use.
void set_num_threads(int count);
int get_num_threads();

}  // namespace gradsan
