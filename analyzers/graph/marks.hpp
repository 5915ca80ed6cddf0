// Ties findings to the entries of a history.
#pragma once

#include <span>

#include "analyzers/graph/history.hpp"
#include "analyzers/report.hpp"

namespace gradsan::graph {

// Marks the guilty entry of `finding`, the related ones and the parameters that it affects. With
// `must_show`, a finding that no entry stands for gets an entry of its own.
void mark_finding(History& history, const trace::Tables& tables, const Finding& finding, std::size_t position,
                  bool must_show);

// Whether a mark asks for the entry to be drawn and its modules to be open.
inline bool pinned(const Vertex& vertex) {
  for (const Mark& mark : vertex.marks) {
    if (mark.role != Mark::Role::affected) return true;
  }
  return false;
}

}  // namespace gradsan::graph
