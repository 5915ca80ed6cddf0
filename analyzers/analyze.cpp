#include "analyzers/analyze.hpp"

#include "analyzers/trace/reader.hpp"

namespace gradsan {

std::span<const RuleInfo> all_rules() { return {}; }

Report analyze(std::span<const std::filesystem::path> traces, const AnalysisOptions& options) {
  struct Counter : trace::Listener {
    using Listener::on;
    void on(const trace::Op& /*event*/) override { ++report.coverage.ops; }
    void on(const trace::Backward& /*event*/) override { ++report.coverage.backward_passes; }
    void on(const trace::End& event) override { report.program.exit_code = event.exit_code; }
    Report report;
  } counter;
  for (const auto& path : traces) {
    trace::Tables tables;
    counter.report.coverage.complete &= trace::read_trace(path, tables, counter).complete;
  }
  counter.report.seed = options.seed;
  return counter.report;
}

}  // namespace gradsan
