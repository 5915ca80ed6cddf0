// Small operations on text.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gradsan::cli {

// The parts between separators, trimmed, without the empty ones.
std::vector<std::string> split(std::string_view text, char separator);

}  // namespace gradsan::cli
