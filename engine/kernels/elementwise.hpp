// Elementwise maps with broadcasting, type promotion and threads.
//
// A map compiles to one loop over contiguous doubles (and one over int64 where integers stay integers). The
// driver passes operands of another type or layout through small buffers, so op files compile quickly.
#pragma once

#include <utility>

#include "engine/kernels/memory.hpp"
#include "engine/kernels/parallel.hpp"

namespace gradsan::detail {

constexpr size_t max_map_inputs = 4;

/// `out[i] = f(in[0][i], in[1][i], ...)` for `count` elements. `out` may be one of the inputs.
using MapLoop = void (*)(const void* function, void* out, const void* const* in, int64_t count);

struct Map {
  const void* function = nullptr;
  MapLoop on_doubles = nullptr;
  MapLoop on_floats = nullptr;    ///< Null: float32 is computed in double.
  MapLoop on_integers = nullptr;  ///< Null: integers are promoted to float64.
  bool gives_bool = false;
  /// The inputs before this one are conditions, which take no part in type promotion.
  size_t first_promoted = 0;
};

Tensor run_map(const Map& map, List<const Tensor*> inputs);

template <class T, class F, size_t... I>
void map_loop(const void* function, void* out, const void* const* in, int64_t count) {
  const F f = *static_cast<const F*>(function);
  const T* const inputs[] = {static_cast<const T*>(in[I])...};
  using Result = std::conditional_t<std::is_same_v<decltype(f(inputs[I][0]...)), bool>, bool, T>;
  auto* results = static_cast<Result*>(out);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) results[i] = f(inputs[I][i]...);
}

template <class T, class F, size_t... I>
constexpr MapLoop loop_for(std::index_sequence<I...>) {
  return map_loop<T, F, I...>;
}

/// Applies `f(double...)`. The result has the inputs' floating type, or is bool if `f` returns bool.
template <class F, class... Inputs>
Tensor map_real(const F& f, const Inputs&... inputs) {
  return run_map({.function = static_cast<const void*>(&f),
                  .on_doubles = loop_for<double, F>(std::index_sequence_for<Inputs...>()),
                  .gives_bool = std::is_same_v<decltype(f((void(inputs), 0.0)...)), bool>},
                 {&inputs...});
}

/// Like `map_real`, but integers and bools keep their type and go through `on_integers(int64_t...)`.
template <class F, class G, class... Inputs>
Tensor map_numbers(const F& on_reals, const G& on_integers, const Inputs&... inputs) {
  const bool real = (is_floating(inputs.dtype()) || ...);
  constexpr auto arity = std::index_sequence_for<Inputs...>();
  return run_map(
      {.function = real ? static_cast<const void*>(&on_reals) : static_cast<const void*>(&on_integers),
       .on_doubles = loop_for<double, F>(arity),
       .on_integers = loop_for<int64_t, G>(arity),
       .gives_bool = std::is_same_v<decltype(on_reals((void(inputs), 0.0)...)), bool>},
      {&inputs...});
}

/// `map_numbers` with one generic function for both.
template <class F, class... Inputs>
Tensor map_any(const F& f, const Inputs&... inputs) {
  return map_numbers(f, f, inputs...);
}

/// Lets the next map write its result straight into `destination`, if it fits.
class MapDestination {
 public:
  explicit MapDestination(const Tensor* destination) { offered = destination; }
  MapDestination(const MapDestination&) = delete;
  MapDestination& operator=(const MapDestination&) = delete;
  ~MapDestination() { offered = nullptr; }
  static const Tensor* take() { return std::exchange(offered, nullptr); }

 private:
  static inline thread_local constinit const Tensor* offered = nullptr;
};

}  // namespace gradsan::detail
