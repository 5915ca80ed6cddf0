// How the program ends, and the words for what the user got wrong.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gradsan::cli {

enum class Status { clean = 0, findings = 1, usage = 2, program_failed = 3 };

// Ends the program with one line and Status::usage.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// "unknown KIND `name`", followed by the nearest of `known` or, if none is near, by all of them.
std::string unknown_name(std::string_view kind, std::string_view name,
                         std::span<const std::string_view> known);

}  // namespace gradsan::cli
