// Completion scripts, made from the tables of commands and options.
#pragma once

#include <string>
#include <string_view>

namespace gradsan::cli {

std::string completion_script(std::string_view shell);

}  // namespace gradsan::cli
