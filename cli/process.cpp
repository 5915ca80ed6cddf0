#include "cli/process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>

#include "cli/errors.hpp"

namespace gradsan::cli {
namespace {

[[noreturn]] void fail(std::string_view action, int cause = errno) {
  throw UsageError(fmt::format("cannot {}: {}", action, std::strerror(cause)));
}

bool take_signal(const sigset_t& signals, long within_nanoseconds) {
  const timespec limit{.tv_sec = 0, .tv_nsec = within_nanoseconds};
  return sigtimedwait(&signals, nullptr, &limit) > 0;
}

// A signal does not say whether it went to the whole process group, as Ctrl-C does, and so has reached the
// child already. Another member of the group knows: this one answers whether it got the same signal.
void witness_signals(int socket) {
  constexpr long delivery_nanoseconds = 50'000'000;
  for (int number = 0; recv(socket, &number, sizeof number, 0) == sizeof number;) {
    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, number);
    const bool seen = take_signal(wanted, delivery_nanoseconds);
    send(socket, &seen, sizeof seen, MSG_NOSIGNAL);
  }
}

bool reached_group(const Companion& witness, int number) {
  bool seen = false;
  send(witness.socket(), &number, sizeof number, MSG_NOSIGNAL);
  return recv(witness.socket(), &seen, sizeof seen, 0) == sizeof seen && seen;
}

pid_t start(const std::vector<std::string>& command, const std::map<std::string, std::string>& variables,
            const HeldSignals& held) {
  std::vector<char*> arguments(command.size() + 1);
  for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = const_cast<char*>(command[i].c_str());
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) fail("make a pipe");
  const Descriptor failure(ends[0]);
  const pid_t parent = getpid();
  const pid_t child = fork();
  int cause = errno;
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(EXIT_FAILURE);
    for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
    held.release();
    execv(arguments[0], arguments.data());
    cause = errno;
    _exit(write(ends[1], &cause, sizeof cause) < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
  }
  close(ends[1]);
  if (child > 0 && read(failure.get(), &cause, sizeof cause) <= 0) return child;
  if (child > 0) waitpid(child, nullptr, 0);
  fail("start " + command[0], cause);
}

std::filesystem::path make_folder() {
  const char* chosen = std::getenv("TMPDIR");
  const std::filesystem::path parent =
      std::filesystem::absolute(chosen != nullptr && *chosen != 0 ? chosen : "/tmp");
  std::string pattern = parent / "gradsan-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) fail(fmt::format("make a folder in {} (TMPDIR)", parent.string()));
  return pattern;
}

}  // namespace

void survive_failed_writes() {
  for (const int number : {SIGPIPE, SIGXFSZ}) {
    // A child would inherit SIG_IGN, while a handler falls back to the default when it starts.
    if (std::signal(number, [](int) {}) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

HeldSignals::HeldSignals() {
  sigemptyset(&held_);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_IGN && number != SIGCHLD) continue;
    sigaddset(&held_, number);
    actions_before_[number] = action;
  }
  pthread_sigmask(SIG_BLOCK, &held_, &before_);
  // A thread that a library started earlier blocks nothing, and so may be handed the signal.
  struct sigaction redirect{};
  redirect.sa_handler = [](int number) { tgkill(getpid(), getpid(), number); };
  redirect.sa_flags = SA_RESTART;
  for (const auto& [number, action] : actions_before_) sigaction(number, &redirect, nullptr);
}

int HeldSignals::wait() const {
  int number = 0;
  sigwait(&held_, &number);
  return number;
}

void HeldSignals::discard_pending() const {
  while (take_signal(held_, 0)) {
  }
}

void HeldSignals::release() const {
  for (const auto& [number, action] : actions_before_) sigaction(number, &action, nullptr);
  pthread_sigmask(SIG_SETMASK, &before_, nullptr);
}

Companion::Companion(const std::function<void(int socket)>& work) {
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) fail("make a socket pair");
  const Descriptor theirs(ends[1]);
  socket_ = ends[0];
  const HeldSignals inherited_by_the_fork;
  pid_ = fork();
  if (pid_ < 0) fail("start a process");
  if (pid_ > 0) return;
  close(socket_);
  work(theirs.get());
  _exit(EXIT_SUCCESS);
}

Companion::~Companion() {
  shutdown(socket_, SHUT_RDWR);
  close(socket_);
  waitpid(pid_, nullptr, 0);
}

TemporaryFolder::TemporaryFolder()
    : path_(make_folder()), remover_([this](int socket) {
        setsid();  // a signal to the process group must not end this process first
        char byte = 0;
        recv(socket, &byte, 1, 0);
        std::error_code ignored;
        std::filesystem::remove_all(path_, ignored);
      }) {}

Ending run_child(const std::vector<std::string>& command,
                 const std::map<std::string, std::string>& variables) {
  const HeldSignals held;
  const Companion witness(witness_signals);
  const pid_t child = start(command, variables, held);
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const int number = held.wait();
    if (number == SIGCHLD) continue;
    if (!reached_group(witness, number) || getpgid(child) != getpgrp()) kill(child, number);
  }
  held.discard_pending();  // the signal that ended the child must not end the report too
  if (WIFSIGNALED(status)) return {.exit_code = 128 + WTERMSIG(status), .signal = WTERMSIG(status)};
  return {.exit_code = WEXITSTATUS(status)};
}

}  // namespace gradsan::cli
