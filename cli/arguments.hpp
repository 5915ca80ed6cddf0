// From a command's arguments, and the configuration that they choose, to its settings.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "cli/commands.hpp"

namespace gradsan::cli {

// Nothing if the arguments ask for the help.
std::optional<Settings> read_settings(const Command& command, std::span<const std::string> arguments);

}  // namespace gradsan::cli
