// Throwing Error with the op's name and the user's line, and telling the recorder.
#pragma once

#include "engine/core/value.hpp"

namespace gradsan::detail {

class Node;

/// The `kind` of the trace's `error` event.
enum class ErrorKind : std::uint8_t {
  stale_saved,
  freed_graph,
  leaf_write,
  view_write,
  stale_view,
  overlap,
  escape,
  no_graph,
  storage,
  shape,
  other
};

std::string concat(Values parts);
/// "file:line".
std::string describe(CallSite where);

/// `tensors` are those involved, the written one first.
[[noreturn]] void fail_as(ErrorKind kind, Values message, TensorList tensors = {},
                          const Node* node = nullptr);

/// For bad arguments. The parts are strings, numbers, sizes, dtypes and tensors.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  fail_as(ErrorKind::shape, {Value(parts)...});
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(static_cast<const std::decay_t<const Parts>&>(parts)...);
  }
}

}  // namespace gradsan::detail
