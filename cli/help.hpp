// The text of --help.
#pragma once

#include <string>

#include "cli/commands.hpp"

namespace gradsan::cli {

std::string general_help();
std::string command_help(const Command& command);

}  // namespace gradsan::cli
