// A copy of the running program that the kernel keeps from touching anything outside itself.
#pragma once

#include <sys/types.h>

#include <stdexcept>
#include <string>

namespace gradsan::detail::record {

/// Why a probe has no answer.
struct ProbeFailure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The copy has one thread, no descriptor but the one to its parent, no writable shared memory, and no system
/// calls but those that manage its own memory. It sends no SIGCHLD, and `wait` does not see it.
class SealedFork {
 public:
  /// Returns twice. In the copy it returns once the parent asks, and nothing is recorded there.
  SealedFork();
  SealedFork(const SealedFork&) = delete;
  SealedFork& operator=(const SealedFork&) = delete;
  ~SealedFork();

  bool is_copy() const { return process_ == 0; }
  /// Lets the copy run, and returns its answer.
  std::string ask(double seconds);

  // These end the copy.
  [[noreturn]] static void answer(std::string_view text);
  [[noreturn]] static void give_up(std::string_view reason);

 private:
  pid_t process_ = -1;
  int channel_ = -1;
};

}  // namespace gradsan::detail::record
