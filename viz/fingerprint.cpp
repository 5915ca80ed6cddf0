#include "viz/fingerprint.hpp"

#include <fmt/core.h>

#include <cstdint>

#include "viz/escape.hpp"

namespace gradsan::viz {
namespace {

namespace fs = std::filesystem;

bool leads_down(const fs::path& relative) { return !relative.empty() && *relative.begin() != ".."; }

}  // namespace

std::string relative_path(std::string_view file, const Program& program, const fs::path& root) {
  // Python names code that has no file `<stdin>`, `<string>` and the like.
  const bool no_file = file.empty() || (file.starts_with('<') && file.ends_with('>'));
  if (root.empty() || no_file) return std::string(file);
  const fs::path full = (fs::path(program.directory) / file).lexically_normal();
  if (full.is_relative()) return full.generic_string();
  if (const fs::path relative = full.lexically_relative(root.lexically_normal()); leads_down(relative)) {
    return relative.generic_string();
  }
  // Either path may have been reached through a symbolic link.
  std::error_code error;
  const fs::path resolved = fs::relative(full, root, error);
  return (!error && leads_down(resolved) ? resolved : full).generic_string();
}

// 64-bit FNV-1a. Baselines and code scanning services store the result, so it must never change.
std::string fingerprint(std::string_view file, std::string_view rule, std::string_view line_text) {
  constexpr std::uint64_t prime = 0x100000001b3;
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::string_view part : {file, rule, trim(line_text)}) {
    for (const char byte : part) hash = (hash ^ static_cast<unsigned char>(byte)) * prime;
    hash *= prime;  // a zero byte ends each part
  }
  return fmt::format("{:016x}", hash);
}

}  // namespace gradsan::viz
