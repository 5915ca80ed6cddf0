#pragma once

#include <string_view>

namespace gradsan::state {

// The distance from 1 to the next number of a dtype; 0 for the exact types.
constexpr double rounding_unit(std::string_view dtype) {
  if (dtype == "float64" || dtype == "complex128") return 0x1p-52;
  if (dtype == "float32" || dtype == "complex64") return 0x1p-23;
  if (dtype == "float16") return 0x1p-10;
  if (dtype == "bfloat16") return 0x1p-7;
  return dtype.starts_with("float") ? 0x1p-3 : 0;
}

}  // namespace gradsan::state
