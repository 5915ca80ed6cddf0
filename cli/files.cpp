#include "cli/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "cli/errors.hpp"
#include "cli/process.hpp"

namespace gradsan::cli {
namespace {

constexpr std::size_t max_text_bytes = std::size_t{64} << 20;
constexpr mode_t new_file_mode = 0666;

[[noreturn]] void fail(std::string_view verb, const fs::path& path, std::string_view cause) {
  throw UsageError(fmt::format("cannot {} {}: {}", verb, path.string(), cause));
}

bool write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

// True also for /dev/stdout where that leads to a file, which the shell has open and must keep.
bool is_stream(const fs::path& path) {
  std::error_code ignored;
  const std::string name = path.lexically_normal();
  return fs::is_other(path, ignored) || name.starts_with("/dev/std") || name.starts_with("/dev/fd/") ||
         name.starts_with("/proc/self/fd/");
}

// Writing through a link changes its target and keeps the link.
fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path target = fs::weakly_canonical(fs::absolute(path), error);
  if (error) fail("write", path, error.message());
  return target;
}

bool fill(int descriptor, const fs::path& replaced, std::string_view bytes) {
  if (struct stat old{}; stat(replaced.c_str(), &old) == 0) fchmod(descriptor, old.st_mode & ALLPERMS);
  return write_all(descriptor, bytes) && fsync(descriptor) == 0;
}

// The file has no name until it is whole, so that even SIGKILL leaves nothing. Not every file system can.
bool write_unnamed(const fs::path& target, const fs::path& draft, std::string_view bytes) {
  const Descriptor file(open(target.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, new_file_mode));
  return file && fill(file.get(), target, bytes) &&
         linkat(AT_FDCWD, fmt::format("/proc/self/fd/{}", file.get()).c_str(), AT_FDCWD, draft.c_str(),
                AT_SYMLINK_FOLLOW) == 0;
}

bool write_named(const fs::path& target, const fs::path& draft, std::string_view bytes) {
  const Descriptor file(open(draft.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, new_file_mode));
  return file && fill(file.get(), target, bytes);
}

}  // namespace

std::string read_text(const fs::path& path) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) fail("read", path, std::strerror(errno));
  std::string text;
  std::array<char, 1 << 16> block{};
  for (int size = 0; (size = gzread(file.get(), block.data(), block.size())) > 0;) {
    text.append(block.data(), size);
    if (text.size() > max_text_bytes) fail("read", path, "it is larger than 64 MiB");
  }
  int error = Z_OK;
  gzerror(file.get(), &error);
  if (error != Z_OK) fail("read", path, error == Z_ERRNO ? std::strerror(errno) : "its gzip data is damaged");
  if (text.find('\0') != std::string::npos) fail("read", path, "it is UTF-16 or binary; save it as UTF-8");
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (text.starts_with(byte_order_mark)) text.erase(0, byte_order_mark.size());
  return text;
}

void require_writable(const fs::path& path) {
  if (is_stream(path)) return;
  const fs::path target = resolved(path);
  if (fs::is_directory(target) || !path.has_filename()) fail("write", path, "it is a folder");
  if (!fs::is_directory(target.parent_path())) fail("write", path, "its folder does not exist");
  if (access(target.parent_path().c_str(), W_OK) != 0 ||
      (is_file(target) && access(target.c_str(), W_OK) != 0)) {
    fail("write", path, std::strerror(errno));
  }
}

void write_file(const fs::path& path, std::string_view bytes) {
  if (is_stream(path)) {
    const Descriptor stream(open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC));
    if (!stream || !write_all(stream.get(), bytes)) fail("write", path, std::strerror(errno));
    return;
  }
  const fs::path target = resolved(path);
  const fs::path draft = target.parent_path() / fmt::format(".gradsan-{}.tmp", getpid());
  const HeldSignals until_the_draft_is_gone;
  const bool written = write_unnamed(target, draft, bytes) || write_named(target, draft, bytes);
  if (written && rename(draft.c_str(), target.c_str()) == 0) return;
  const int cause = errno;
  unlink(draft.c_str());
  fail("write", path, std::strerror(cause));
}

void write_stream(int descriptor, std::string_view bytes) {
  if (write_all(descriptor, bytes) || errno == EPIPE) return;
  fail("write", descriptor == STDOUT_FILENO ? "to stdout" : "to stderr", std::strerror(errno));
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

bool same_file(const fs::path& first, const fs::path& second) {
  if (is_stream(first) || is_stream(second)) return false;
  std::error_code ignored;
  return fs::equivalent(first, second, ignored) ||
         fs::absolute(first).lexically_normal() == fs::absolute(second).lexically_normal();
}

fs::path repository_root(const fs::path& folder) {
  std::error_code ignored;
  for (fs::path above = folder; above.has_relative_path(); above = above.parent_path()) {
    if (fs::exists(above / ".git", ignored)) return above;
  }
  return folder;
}

}  // namespace gradsan::cli
