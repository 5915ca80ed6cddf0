// An append-only file with a buffer that a signal handler can write out.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

namespace gradsan::detail::record {

/// Failures throw std::system_error, and what reached the file stays.
class File {
 public:
  explicit File(std::string path);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  void append(std::string_view bytes);
  void flush();
  /// Replaces bytes that were appended earlier.
  void overwrite(std::int64_t position, std::string_view bytes);
  /// Safe in a signal handler. Writes the buffer and then `last`, unless a flush was interrupted.
  void flush_in_emergency(std::string_view last) noexcept;

  /// After a failure the file may end in the middle of a line, so nothing more may be added.
  bool has_failed() const { return failed_; }
  std::int64_t size() const {
    return written_ + static_cast<std::int64_t>(buffered_.load(std::memory_order_relaxed));
  }

 private:
  static constexpr std::size_t capacity = std::size_t{64} << 10;
  /// 0, or the error number.
  int write_out(std::string_view bytes) noexcept;
  void write_or_throw(std::string_view bytes);

  std::string path_;
  int descriptor_;
  std::int64_t size_limit_;
  std::unique_ptr<char[]> buffer_;
  std::atomic<std::size_t> buffered_{0};
  std::atomic<bool> writing_{false};
  std::int64_t written_ = 0;
  bool failed_ = false;
};

}  // namespace gradsan::detail::record
