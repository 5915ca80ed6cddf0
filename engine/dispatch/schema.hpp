// An op's schema and its `saves`, parsed.
#pragma once

#include "engine/dispatch/op.hpp"

namespace gradsan::detail {

struct Param {
  std::string_view name;
  bool is_tensor = false;       ///< Tensor or Tensor?
  bool is_tensor_list = false;  ///< Tensor[] or Tensor?[]
  bool optional = false;        ///< The tensor, or an item of the list, may be None.
  bool has_default = false;
  Value fallback;
};

struct SaveRule {
  std::string_view name;
  bool is_result = false;
  size_t index = 0;               ///< Of the argument or the result.
  std::uint32_t wanted_by = ~0U;  ///< Bit `i`: the gradient of argument `i` reads it.
};

struct Schema {
  std::string_view name;
  std::string in_place_name;
  std::vector<std::string_view> overloads;  ///< The default overload is the empty string.
  std::vector<Param> params;
  bool open_ended = false;  ///< Ends in `...`: further arguments (device, layout) are ignored.
  std::vector<SaveRule> saves;
  bool saves_layout = false;
  size_t index = 0;  ///< The op's position in `all_ops()`.
};

/// Aborts on a malformed definition, which is a fault in the engine.
Schema parse_schema(const OpDef& definition);

}  // namespace gradsan::detail
