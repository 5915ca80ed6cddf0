#include "engine/record/file.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>
#include <limits>
#include <system_error>

namespace gradsan::detail::record {
namespace {

/// Writing beyond this would raise a signal that ends the program.
std::int64_t file_size_limit() {
  rlimit limit{};
  const bool limited = getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  return limited ? static_cast<std::int64_t>(limit.rlim_cur) : std::numeric_limits<std::int64_t>::max();
}

}  // namespace

File::File(std::string path)
    : path_(std::move(path)),
      descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)),
      size_limit_(file_size_limit()),
      buffer_(std::make_unique_for_overwrite<char[]>(capacity)) {
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), "cannot write " + path_);
}

File::~File() { close(descriptor_); }

void File::append(std::string_view bytes) {
  if (bytes.empty()) return;
  if (bytes.size() > capacity - buffered_.load(std::memory_order_relaxed)) flush();
  if (bytes.size() > capacity) return write_or_throw(bytes);
  const std::size_t used = buffered_.load(std::memory_order_relaxed);
  std::memcpy(buffer_.get() + used, bytes.data(), bytes.size());
  buffered_.store(used + bytes.size(), std::memory_order_release);
}

void File::flush() {
  if (buffered_ > 0) write_or_throw({buffer_.get(), buffered_});
}

void File::overwrite(std::int64_t position, std::string_view bytes) {
  flush();
  if (pwrite(descriptor_, bytes.data(), bytes.size(), position) < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot write " + path_);
  }
}

void File::flush_in_emergency(std::string_view last) noexcept {
  if (writing_.exchange(true)) return;
  if (write_out({buffer_.get(), buffered_}) == 0) write_out(last);
}

void File::write_or_throw(std::string_view bytes) {
  if (writing_.exchange(true)) return;  // A signal handler has taken over, and the process is ending.
  const int error = write_out(bytes);
  buffered_ = 0;
  failed_ = failed_ || error != 0;
  writing_ = false;
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot write " + path_);
}

int File::write_out(std::string_view bytes) noexcept {
  const int program_errno = errno;
  int error = 0;
  while (error == 0 && !bytes.empty()) {
    const auto allowed = static_cast<std::size_t>(size_limit_ - written_);
    const ssize_t count =
        allowed > 0 ? write(descriptor_, bytes.data(), std::min(bytes.size(), allowed)) : -1;
    if (count < 0) {
      error = allowed == 0 ? EFBIG : errno == EINTR ? 0 : errno;
      continue;
    }
    written_ += count;
    bytes.remove_prefix(count);
  }
  errno = program_errno;
  return error;
}

}  // namespace gradsan::detail::record
