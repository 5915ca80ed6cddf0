// Settings in gradsan.toml, or under [tool.gradsan] in pyproject.toml.
#pragma once

#include <filesystem>
#include <vector>

#include "cli/options.hpp"

namespace gradsan::cli {

// The nearest configuration at or above the working directory, within its repository. Empty if there is none.
std::filesystem::path find_config();

std::vector<Assignment> read_config(const std::filesystem::path& file);

}  // namespace gradsan::cli
