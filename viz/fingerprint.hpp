// Names for files and findings that stay the same between machines and edits.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "analyzers/report.hpp"

namespace gradsan::viz {

// A recorded `file` relative to `root` if it lies below it, and otherwise absolute. A relative `file`
// starts from `program.directory`. An empty `root` leaves the file as recorded.
std::string relative_path(std::string_view file, const Program& program, const std::filesystem::path& root);

// Sixteen hexadecimal digits. Blanks around `line_text` do not count, and neither does the line's number.
std::string fingerprint(std::string_view file, std::string_view rule, std::string_view line_text);

}  // namespace gradsan::viz
