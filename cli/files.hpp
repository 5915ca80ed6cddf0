// Reading and writing the user's files. Failures are UsageErrors that name the file and the cause.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace gradsan::cli {

namespace fs = std::filesystem;

// A UTF-8 file, plain or gzipped, without its byte-order mark.
std::string read_text(const fs::path& path);

// Throws unless `path` can be written. Called before long work, whose result would otherwise be lost.
void require_writable(const fs::path& path);

// Replaces `path` all at once, or leaves it as it was. Pipes and devices are written directly.
void write_file(const fs::path& path, std::string_view bytes);

// Writes to stdout or stderr. A reader that has left is no failure.
void write_stream(int descriptor, std::string_view bytes);

bool is_file(const fs::path& path);
bool same_file(const fs::path& first, const fs::path& second);

// The nearest folder at or above `folder` that holds `.git`, or else `folder`.
fs::path repository_root(const fs::path& folder);

}  // namespace gradsan::cli
