// Factories, elementwise math, sums, matrix products and joins. Names and semantics follow PyTorch.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan {

// Factories.
/// A float64 vector.
Tensor tensor(List<double> values, Location where = {});
/// `values` in row-major order.
Tensor tensor(List<double> values, IntList sizes, DType dtype = DType::float64, Location where = {});
/// An int64 vector.
Tensor int_tensor(IntList values, Location where = {});
/// A 0-d tensor.
Tensor scalar_tensor(Operand value, DType dtype = DType::float64);
Tensor empty(IntList sizes, DType dtype = DType::float64, Location where = {});
Tensor empty_strided(IntList sizes, IntList strides, DType dtype = DType::float64, Location where = {});
Tensor zeros(IntList sizes, DType dtype = DType::float64, Location where = {});
Tensor ones(IntList sizes, DType dtype = DType::float64, Location where = {});
Tensor full(IntList sizes, Operand value, DType dtype = DType::float64);
Tensor empty_like(const Tensor& x, Location where = {});
Tensor zeros_like(const Tensor& x, Location where = {});
Tensor ones_like(const Tensor& x, Location where = {});
Tensor full_like(const Tensor& x, Operand value);
Tensor eye(std::int64_t size, DType dtype = DType::float64, Location where = {});
/// int64 if every argument is an integer, else float64.
Tensor arange(Operand end);
Tensor arange(Operand start, Operand end, Operand step = 1);
Tensor linspace(double start, double end, std::int64_t steps, DType dtype = DType::float64,
                Location where = {});

// Random numbers, from one generator that all threads share.
void manual_seed(std::uint64_t seed);
Tensor rand(IntList sizes, DType dtype = DType::float64, Location where = {});
Tensor randn(IntList sizes, DType dtype = DType::float64, Location where = {});
Tensor randint(std::int64_t low, std::int64_t high, IntList sizes, Location where = {});
Tensor randperm(std::int64_t count, Location where = {});
Tensor rand_like(const Tensor& x, Location where = {});
Tensor randn_like(const Tensor& x, Location where = {});

// Elementwise, one input.
Tensor abs(const Tensor& x, Location where = {});
Tensor acos(const Tensor& x, Location where = {});
Tensor acosh(const Tensor& x, Location where = {});
Tensor asin(const Tensor& x, Location where = {});
Tensor asinh(const Tensor& x, Location where = {});
Tensor atan(const Tensor& x, Location where = {});
Tensor atanh(const Tensor& x, Location where = {});
Tensor ceil(const Tensor& x, Location where = {});
Tensor cos(const Tensor& x, Location where = {});
Tensor cosh(const Tensor& x, Location where = {});
Tensor erf(const Tensor& x, Location where = {});
Tensor erfc(const Tensor& x, Location where = {});
Tensor exp(const Tensor& x, Location where = {});
Tensor exp2(const Tensor& x, Location where = {});
Tensor expm1(const Tensor& x, Location where = {});
Tensor floor(const Tensor& x, Location where = {});
Tensor log(const Tensor& x, Location where = {});
Tensor log10(const Tensor& x, Location where = {});
Tensor log1p(const Tensor& x, Location where = {});
Tensor log2(const Tensor& x, Location where = {});
Tensor neg(const Tensor& x, Location where = {});
Tensor reciprocal(const Tensor& x, Location where = {});
Tensor relu(const Tensor& x, Location where = {});
Tensor round(const Tensor& x, Location where = {});
Tensor rsqrt(const Tensor& x, Location where = {});
Tensor sigmoid(const Tensor& x, Location where = {});
Tensor sign(const Tensor& x, Location where = {});
Tensor sin(const Tensor& x, Location where = {});
Tensor sinh(const Tensor& x, Location where = {});
Tensor sqrt(const Tensor& x, Location where = {});
Tensor square(const Tensor& x, Location where = {});
Tensor tan(const Tensor& x, Location where = {});
Tensor tanh(const Tensor& x, Location where = {});
Tensor trunc(const Tensor& x, Location where = {});
Tensor isfinite(const Tensor& x, Location where = {});
Tensor isinf(const Tensor& x, Location where = {});
Tensor isnan(const Tensor& x, Location where = {});
Tensor logical_not(const Tensor& x, Location where = {});
Tensor bitwise_not(const Tensor& x, Location where = {});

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
Tensor clamp(const Tensor& x, std::optional<Operand> low, std::optional<Operand> high, Location where = {});
Tensor lerp(const Tensor& start, const Tensor& end, Operand weight);
Tensor where(const Tensor& condition, Operand a, Operand b);
Tensor masked_fill(const Tensor& x, const Tensor& mask, Operand value);

// Sums. An empty `dims` means every dimension.
Tensor sum(const Tensor& x, Location where = {});
Tensor sum(const Tensor& x, IntList dims, bool keepdim = false, Location where = {});
Tensor mean(const Tensor& x, Location where = {});
Tensor mean(const Tensor& x, IntList dims, bool keepdim = false, Location where = {});
/// Undoes broadcasting: sums `x` down to `sizes`.
Tensor sum_to_size(const Tensor& x, IntList sizes, Location where = {});

// Matrix products.
Tensor matmul(const Tensor& a, const Tensor& b, Location where = {});
Tensor mm(const Tensor& a, const Tensor& b, Location where = {});
Tensor bmm(const Tensor& a, const Tensor& b, Location where = {});
Tensor mv(const Tensor& matrix, const Tensor& vector, Location where = {});
Tensor dot(const Tensor& a, const Tensor& b, Location where = {});
Tensor addmm(const Tensor& bias, const Tensor& a, const Tensor& b, double beta = 1, double alpha = 1,
             Location where = {});
/// `x` times the transpose of `weight`, plus `bias` if it is defined.
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, Location where = {});

// Joining and moving elements.
Tensor cat(TensorList tensors, std::int64_t dim = 0, Location where = {});
Tensor stack(TensorList tensors, std::int64_t dim = 0, Location where = {});
Tensor nonzero(const Tensor& x, Location where = {});
Tensor gather(const Tensor& x, std::int64_t dim, const Tensor& index, Location where = {});
Tensor scatter_add(const Tensor& x, std::int64_t dim, const Tensor& index, const Tensor& source,
                   Location where = {});
/// Copies of `x` in which the named view holds `source`.
Tensor select_scatter(const Tensor& x, const Tensor& source, std::int64_t dim, std::int64_t index,
                      Location where = {});
Tensor slice_scatter(const Tensor& x, const Tensor& source, std::int64_t dim, std::int64_t start,
                     std::int64_t end, std::int64_t step = 1, Location where = {});
Tensor as_strided_scatter(const Tensor& x, const Tensor& source, IntList sizes, IntList strides,
                          std::optional<std::int64_t> offset = {}, Location where = {});

/// Threads for large ops. The default is OMP_NUM_THREADS, else the processors that the process may use.
void set_num_threads(int count);
int get_num_threads();

}  // namespace gradsan
