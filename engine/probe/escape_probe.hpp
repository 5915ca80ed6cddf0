// Finds out whether values that left the engine come back into the loss. Forks wait where the values left,
// and once the program starts a backward pass they run the same stretch with the values nudged.
#pragma once

#include <chrono>
#include <list>
#include <map>
#include <set>

#include "engine/probe/sealed_fork.hpp"
#include "engine/record/text.hpp"

namespace gradsan::detail::record {

class EscapeProbes {
 public:
  explicit EscapeProbes(std::uint64_t seed) : seed_(seed) {}

  /// Returns in the forks as well. `last_node` is the newest node so far.
  void escape(TraceId moment, TraceId site, TraceId last_node, const Tensor& x);
  /// The `escape_probe` lines for a pass, whose roots' newest node is `last_root`.
  std::string settle(TensorList roots, TraceId last_root);
  void forget() { pending_.clear(); }

 private:
  struct Pending {
    TraceId moment, last_node;
    double scale;
    std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
    std::list<SealedFork> forks;
    std::string failure;
  };
  static void measure(Pending& pending, TensorList roots, Text& out);

  std::uint64_t seed_;
  std::map<TraceId, Pending> pending_;       ///< By site.
  std::map<TraceId, std::uint64_t> visits_;  ///< For each site, the passes that it came before.
  std::set<TraceId> seen_;
};

/// In a probe, nudges the values if they leave on the line that it is about; else does nothing.
void nudge_escaping(double* values, size_t count);
/// In a probe, reports the loss and ends; else does nothing.
void end_escape_probe(TensorList roots);

}  // namespace gradsan::detail::record
