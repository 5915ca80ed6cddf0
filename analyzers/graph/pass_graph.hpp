// One backward pass of a trace as a graph: what led to it, and where the findings lie in it.
#pragma once

#include <boost/graph/adjacency_list.hpp>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>

#include "analyzers/graph/vertex.hpp"
#include "analyzers/report.hpp"
#include "analyzers/trace/tables.hpp"

namespace gradsan::graph {

// Vertices are numbered in the order of the run, so every edge leads to a higher number.
using Graph = boost::adjacency_list<boost::vecS, boost::vecS, boost::bidirectionalS, Vertex, Edge>;

struct PassGraph {
  Graph graph;
  std::vector<Scope> scopes;
  std::unique_ptr<trace::Tables> tables;
  Id pass = 0;    // 0 for what a program computed after its last pass
  Id passes = 0;  // in the trace
};

struct PassRequest {
  std::size_t trace = 0;               // the position that findings know this trace by
  Id pass = 0;                         // 0 for the pass of `finding`, or else the first training pass
  std::optional<std::size_t> finding;  // position in the report
  bool only_finding = false;           // mark no other
  bool notes = false;                  // mark notes too
  bool constants = false;              // keep the ops that compute data, masks and other constants
};

// Throws TraceError.
PassGraph read_pass(const std::filesystem::path& trace, std::span<const Finding> findings,
                    const PassRequest& request);

// The steps of `read_pass`.
struct History;
void select_vertices(History&& history, bool constants, PassGraph& pass);
void trace_paths(Graph& graph);

}  // namespace gradsan::graph
