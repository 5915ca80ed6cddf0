#include "cli/errors.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <vector>

namespace gradsan::cli {
namespace {

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

// A part of a name, such as `mismatch`, is as near as a slip of two letters.
std::size_t distance(std::string_view name, std::string_view candidate) {
  const std::size_t edits = edit_distance(name, candidate);
  const bool part = name.size() >= 4 && candidate.find(name) != std::string_view::npos;
  return part ? std::min<std::size_t>(edits, 2) : edits;
}

}  // namespace

std::string unknown_name(std::string_view kind, std::string_view name,
                         std::span<const std::string_view> known) {
  const auto nearest =
      std::ranges::min_element(known, {}, [&](std::string_view other) { return distance(name, other); });
  if (nearest != known.end() && distance(name, *nearest) <= std::max<std::size_t>(2, name.size() / 2)) {
    return fmt::format("unknown {} `{}`; did you mean `{}`?", kind, name, *nearest);
  }
  return fmt::format("unknown {} `{}`; choose from {}", kind, name, fmt::join(known, ", "));
}

}  // namespace gradsan::cli
