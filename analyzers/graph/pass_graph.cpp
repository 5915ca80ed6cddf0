#include "analyzers/graph/pass_graph.hpp"

#include <algorithm>

#include "analyzers/graph/history.hpp"
#include "analyzers/graph/marks.hpp"

namespace gradsan::graph {
namespace {

// Marking a finding takes a few walks over the history, and no picture has room for more than this.
constexpr std::size_t most_marked = 50;

Destination destination_of(std::span<const Finding> findings, const PassRequest& request) {
  if (request.pass != 0 || !request.finding) return {request.pass, 0};
  const Finding& finding = findings[*request.finding];
  if (finding.pass != 0) return {finding.pass, 0};
  if (finding.explains_failure) return {0, std::numeric_limits<Id>::max()};
  if (finding.moments.empty()) return {0, 0, &finding.where};
  return {0, finding.moments[0]};
}

bool belongs_here(const Finding& finding, const History& history) {
  if (finding.pass != 0)
    return history.pass != 0 ? finding.pass == history.pass : finding.pass > history.passes;
  if (finding.moments.empty()) return !finding.explains_failure || history.pass == 0;
  const auto found = history.by_moment.find(finding.moments[0]);
  return found != history.by_moment.end() && history.entries[found->second].after_pass == history.after_pass;
}

}  // namespace

PassGraph read_pass(const std::filesystem::path& trace, std::span<const Finding> findings,
                    const PassRequest& request) {
  PassGraph pass;
  pass.tables = std::make_unique<trace::Tables>();
  const Destination destination = destination_of(findings, request);
  History history = read_history(trace, *pass.tables, destination);
  if (destination.line != nullptr && history.pass == 0 && history.passes != 0) {
    // No pass follows that line, so the first shows the model as well as any.
    pass.tables = std::make_unique<trace::Tables>();
    history = read_history(trace, *pass.tables, {});
  }
  pass.pass = history.pass;
  pass.passes = history.passes;
  std::size_t marked = 0;
  for (std::size_t position = 0; position < findings.size(); ++position) {
    const Finding& finding = findings[position];
    const bool asked = request.finding == position;
    const bool here = (asked && request.pass == 0) || belongs_here(finding, history);
    const bool repeats_here = finding.count > 1 && history.pass > finding.pass;
    const bool shown =
        asked || (!request.only_finding && (request.notes || finding.severity != Severity::note) &&
                  marked < most_marked);
    if (finding.trace != request.trace || !shown || !(here || repeats_here)) continue;
    mark_finding(history, *pass.tables, finding, position, here);
    ++marked;
  }
  select_vertices(std::move(history), request.constants, pass);
  trace_paths(pass.graph);
  return pass;
}

}  // namespace gradsan::graph
