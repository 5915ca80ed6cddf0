#include "analyzers/trace/lines.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "analyzers/analyze.hpp"
#include "analyzers/trace/reader.hpp"

namespace gradsan::trace {

LineReader::LineReader(const std::filesystem::path& path)
    : path_(path), buffer_((std::size_t{1} << 18) + padding) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    throw TraceError(fmt::format("{}: is a folder, not a trace", path.string()));
  }
  file_ = gzopen(path.c_str(), "rbe");
  if (file_ == nullptr) {
    throw TraceError(
        fmt::format("{}: cannot open the trace: {}", path.string(), std::generic_category().message(errno)));
  }
}

LineReader::~LineReader() { gzclose(file_); }

void LineReader::fill() {
  std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  end_ -= begin_;
  begin_ = 0;
  const std::size_t capacity = buffer_.size() - padding;
  if (end_ == capacity) {
    if (capacity >= max_line_bytes) {
      throw TraceError(fmt::format("{}:{}: the line is longer than the limit of {} MiB", path_.string(),
                                   number_ + 1, max_line_bytes >> 20));
    }
    buffer_.resize(std::min(capacity * 4, max_line_bytes) + padding);
  }
  const int count =
      gzread(file_, buffer_.data() + end_, static_cast<unsigned>(buffer_.size() - padding - end_));
  if (count > 0) {
    end_ += static_cast<std::size_t>(count);
    return;
  }
  exhausted_ = true;
  int code = Z_OK;
  gzerror(file_, &code);
  if (code == Z_OK || code == Z_BUF_ERROR) return;  // the latter is a gzip stream that was cut short
  throw TraceError(
      fmt::format("{}:{}: cannot read the trace: {}", path_.string(), number_ + 1,
                  code == Z_ERRNO ? std::generic_category().message(errno) : "its gzip data is damaged"));
}

std::optional<std::string_view> LineReader::next() {
  while (true) {
    const char* start = buffer_.data() + begin_;
    const auto* stop = static_cast<const char*>(std::memchr(start, '\n', end_ - begin_));
    if (stop == nullptr && !exhausted_) {
      fill();
      continue;
    }
    if (stop == nullptr && begin_ == end_) return std::nullopt;
    unterminated_ = stop == nullptr;
    std::string_view line(start, unterminated_ ? end_ - begin_ : static_cast<std::size_t>(stop - start));
    begin_ += line.size() + (unterminated_ ? 0 : 1);
    if (++number_ == 1 && line.starts_with("\xEF\xBB\xBF")) line.remove_prefix(3);
    if (line.starts_with('{') || line.find_first_not_of(" \t\r") != std::string_view::npos) return line;
  }
}

}  // namespace gradsan::trace
