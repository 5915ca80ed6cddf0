#include "cli/analysis.hpp"

#include <atomic>
#include <exception>
#include <memory>
#include <thread>

#include "cli/process.hpp"

namespace gradsan::cli {
namespace {

bool abandoned = false;

struct Outcome {
  Report report;
  std::exception_ptr error;
  std::atomic<bool> done = false;
};

// Nothing if a signal came first. One pass of a large model takes minutes, so the check is not waited for.
std::optional<Report> check_until_signal(const std::vector<std::filesystem::path>& traces,
                                         AnalysisOptions options) {
  options.check_gradients = true;
  options.progress = show_progress;
  const HeldSignals held;
  const auto outcome = std::make_shared<Outcome>();
  std::thread worker([outcome, traces, options, waiter = pthread_self()] {
    try {
      outcome->report = analyze(traces, options);
    } catch (...) {
      outcome->error = std::current_exception();
    }
    outcome->done = true;
    pthread_kill(waiter, SIGCHLD);
  });
  while (held.wait() == SIGCHLD && !outcome->done) {
  }
  end_progress();
  if (!outcome->done) {
    worker.detach();
    abandoned = true;
    return std::nullopt;
  }
  worker.join();
  if (outcome->error) std::rethrow_exception(outcome->error);
  return std::move(outcome->report);
}

}  // namespace

Report analyze_traces(const std::vector<std::filesystem::path>& traces, const Settings& settings,
                      bool check_gradients) {
  if (!check_gradients) return analyze(traces, settings.analysis);
  if (std::optional<Report> report = check_until_signal(traces, settings.analysis)) return std::move(*report);
  log_info("interrupted; reporting what needs no gradient check");
  Report report = analyze(traces, settings.analysis);
  report.coverage.gradients_checked = true;
  report.coverage.unchecked.push_back({.op = "backward", .reason = "the gradient check was interrupted"});
  return report;
}

bool check_was_abandoned() { return abandoned; }

}  // namespace gradsan::cli
