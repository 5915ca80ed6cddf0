// The checks of one pass. Each writes what it finds to the ledger.
#pragma once

#include "analyzers/check/ledger.hpp"

namespace gradsan::check {

// The built-in ops, from the leaves to the roots. Returns what lies hidden in the pass through `origins`.
// Throws Unverifiable.
Verdict check_graph(const Setting& setting, std::set<Origin>& origins);

// A custom Function, by replaying its forward. Throws Unverifiable.
Verdict check_function(const Setting& setting, const Step& function);

// A Function or an op that cannot be replayed, by the recorder's probes. `reason` says why it cannot.
Verdict judge_probes(const Setting& setting, const Step& step, const std::string& reason);

// What the cuts and unrecorded writes among `origins` do to the gradient.
void check_hidden(const Setting& setting, const std::set<Origin>& origins);

// What an unrecorded write did, judged by the values before and after it, for one that cannot be replayed.
HiddenEffect judge_overwrite(const Anchor& write, double roundoff);

}  // namespace gradsan::check
