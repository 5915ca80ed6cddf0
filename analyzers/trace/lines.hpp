// Splits a file, plain or gzipped, into lines.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

struct gzFile_s;

namespace gradsan::trace {

class LineReader {
 public:
  static constexpr std::size_t padding = 128;  // readable bytes after every line, for the JSON parser

  explicit LineReader(const std::filesystem::path& path);
  LineReader(const LineReader&) = delete;
  LineReader& operator=(const LineReader&) = delete;
  ~LineReader();

  // The next line that is not blank, valid until the next call.
  std::optional<std::string_view> next();
  std::uint64_t number() const { return number_; }
  // Whether the file ended inside the last line returned.
  bool unterminated() const { return unterminated_; }

 private:
  void fill();

  std::filesystem::path path_;
  gzFile_s* file_ = nullptr;
  std::vector<char> buffer_;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::uint64_t number_ = 0;
  bool exhausted_ = false;
  bool unterminated_ = false;
};

}  // namespace gradsan::trace
