// All that a program computed up to one backward pass, with where each operand came from.
#pragma once

#include <filesystem>
#include <unordered_map>
#include <vector>

#include "analyzers/graph/vertex.hpp"
#include "analyzers/trace/tables.hpp"

namespace gradsan::graph {

struct Operand {
  Index from = none;  // always an earlier entry
  EdgeKind kind = EdgeKind::gradient;
  bool carries_gradient = false;
};

struct Entry {
  Vertex vertex;
  std::vector<Operand> operands;
  Id module = 0;
  bool knows_module = false;  // only ops and Functions say which module they ran in
  Id inside_pass = 0;         // the backward pass that computed it
  // The last training pass that had ended, or 0. A pass that builds a graph belongs to the one after it.
  Id after_pass = 0;
  std::vector<Id> written_storages;
  bool filler = false;  // takes only a shape from its operand
  bool in_function = false;
  bool raised = false;
};

struct History {
  std::vector<Entry> entries;
  std::unordered_map<Id, Index> by_moment;
  std::unordered_map<Id, Index> by_node;
  Id pass = 0;            // 0 if the history ends with the program and not with a pass
  Index backward = none;  // the entry of `pass`
  Id after_pass = 0;      // that of the entries that were computed for `pass`
  Id passes = 0;          // in the whole trace
};

// The pass to stop at: `pass`, or else the first that ends after `moment`, or else the first training pass.
// The history runs to the end of the program if there is none.
struct Destination {
  Id pass = 0;
  Id moment = 0;
  const Location* line = nullptr;  // if set, the pass must also come after this line has run
};

inline bool on_line(const trace::Tables& tables, Id site, const Location& where) {
  return where.line > 0 && tables.sites[site].line == where.line &&
         tables.files[tables.sites[site].file].path == where.file;
}

History read_history(const std::filesystem::path& trace, trace::Tables& tables, Destination destination);

// Sets the scope of each entry that is `drawn`, and returns the scopes.
std::vector<Scope> assign_scopes(History& history, const trace::Tables& tables,
                                 const std::vector<bool>& drawn);

}  // namespace gradsan::graph
