// What the rest of the engine tells the recorder. Callers test `on()` first, so that it costs one load.
#pragma once

#include <atomic>

#include "engine/core/errors.hpp"
#include "engine/core/state.hpp"
#include "engine/core/tensor_impl.hpp"

namespace gradsan::detail::record {

inline constinit std::atomic<bool> recording{false};

inline bool on() { return recording.load(std::memory_order_relaxed) && !thread_state.in_kernel; }

enum class Escape : std::uint8_t { item, copy, pointer, writable_pointer };

inline void escape(const Tensor&, Escape) {}
inline void error(ErrorKind, std::string_view, TensorList, const Node*) {}
inline void tensor_dies(TensorImpl&) noexcept {}
inline void storage_dies(Storage&) noexcept {}

}  // namespace gradsan::detail::record
