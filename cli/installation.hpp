// Where the recorder, the Python and other programs are.
#pragma once

#include <filesystem>
#include <string>

namespace gradsan::cli {

// The script that starts a Python program under the recorder.
std::filesystem::path find_boot_script();

// `chosen`, or if that is empty the active environment's Python, the one that holds gradsan, or python3.
std::filesystem::path find_python(const std::string& chosen);

// `name` itself if it has a slash, and else its place on the PATH. Empty if that is no executable file.
std::filesystem::path find_executable(const std::string& name);

}  // namespace gradsan::cli
