#pragma once

#include <functional>

#include "gradsan/types.hpp"

namespace gradsan::testing {

/// Whether `action` throws an Error whose message has `words` in it.
inline bool throws(std::string_view words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return std::string_view(error.what()).find(words) != std::string_view::npos;
  }
  return false;
}

}  // namespace gradsan::testing
