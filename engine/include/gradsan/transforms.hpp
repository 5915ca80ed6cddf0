// vmap and grad: functions that turn a function of tensors into another. They compose in any order.
#pragma once

#include "gradsan/tensor.hpp"

namespace gradsan {
namespace detail {

using ListFunction = std::function<std::vector<Tensor>(TensorList)>;

/// Adapts a function of `sizeof...(I)` tensors that returns a Tensor or a std::vector<Tensor>.
template <class F, std::size_t... I>
ListFunction on_list(const F& f, std::index_sequence<I...>) {
  return [&f](TensorList inputs) { return std::vector<Tensor>{f(inputs[I]...)}; };
}

std::vector<Tensor> run_vmap(const ListFunction& f, TensorList inputs,
                             List<std::optional<std::int64_t>> in_dims, std::int64_t out_dim, CallSite where);
Tensor run_grad(const ListFunction& f, TensorList inputs, std::size_t argument, CallSite where);

}  // namespace detail

/// Maps `f` over a dimension of its arguments, without a loop: `f` sees one sample, and its results come back
/// stacked along `out_dim`. `in_dims` has the mapped dimension of each argument, or `std::nullopt` for one
/// that all samples share; left empty it maps dimension 0 of all.
template <class F>
auto vmap(F f, std::vector<std::optional<std::int64_t>> in_dims = {}, std::int64_t out_dim = 0,
          CallSite where = {}) {
  return [=]<class... Inputs>(const Inputs&... inputs) {
    std::vector<Tensor> results = detail::run_vmap(detail::on_list(f, std::index_sequence_for<Inputs...>()),
                                                   {inputs...}, in_dims, out_dim, where);
    if constexpr (std::is_same_v<std::decay_t<std::invoke_result_t<const F&, const Inputs&...>>, Tensor>) {
      return std::move(results[0]);
    } else {
      return results;
    }
  };
}

/// The gradient of `f`, which returns one element, by its argument number `argument`. The gradient can be
/// differentiated in turn wherever it depends on a tensor that requires grad.
template <class F>
  requires(!std::is_convertible_v<F, TensorList> && !std::is_same_v<F, Tensor>)
auto grad(F f, std::size_t argument = 0, CallSite where = {}) {
  return [=]<class... Inputs>(const Inputs&... inputs) {
    return detail::run_grad(detail::on_list(f, std::index_sequence_for<Inputs...>()), {inputs...}, argument,
                            where);
  };
}

}  // namespace gradsan
