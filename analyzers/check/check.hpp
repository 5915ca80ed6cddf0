// The gradient check: replays a trace's checked passes in float64 and measures them against finite
// differences.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "analyzers/analyze.hpp"

namespace gradsan {

// A `gradient-mismatch`, or its note for a straight-through estimator. The rules drop it if another finding
// in that pass is its cause.
struct Mismatch {
  Finding finding;
  std::uint64_t pass = 0;
  std::uint64_t function = 0;  // the custom Function to blame, or 0 for built-in ops
};

// What a cut, an assignment or an unrecorded write does to the gradient of the passes that it reaches.
struct HiddenEffect {
  // `fail`: autograd's gradient is not that of the function computed. Only the leaves that the pass reaches
  // anyway are compared.
  Verdict verdict = Verdict::inconclusive;
  bool straight_through = false;  // it fails, and the true derivative through the place is zero
  std::string evidence;           // a sentence with the numbers, or why it is inconclusive
  std::vector<std::string> parameters;
  std::uint64_t pass = 0;
  std::uint64_t moment = 0;
};

struct CheckResult {
  std::vector<Mismatch> mismatches;
  // By site id, the worst over all checked passes; a site that reaches no checked loss is absent.
  std::map<std::uint64_t, HiddenEffect> cuts;    // `cut` events other than `detach`
  std::map<std::uint64_t, HiddenEffect> writes;  // ops, `assign` and `write` events on a non-leaf's storage
  std::set<std::uint64_t> passes;                // those replayed
  Coverage coverage;                             // checked_passes, nodes, replayed, probed and unchecked
  std::vector<ParameterResult> parameters;
};

CheckResult check_gradients(const std::filesystem::path& trace, const AnalysisOptions& options);

}  // namespace gradsan
