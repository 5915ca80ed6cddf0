// The parameters that got no gradient in any pass, which two rules share.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gradsan::rules {

// Those that an optimizer holds, that required grad when it stepped, and that nothing has replaced.
inline bool is_starved(const Leaf& leaf) {
  if (leaf.optimizer == 0 || leaf.had_gradient || leaf.last_pass != 0 || leaf.replaced_by != 0) return false;
  return leaf.stepped;
}

// "In no pass" is only a note if the trace may lack the passes that would have trained the leaf.
inline bool may_train_later(const state::Live& live, const Leaf& leaf) {
  const auto optimizer = live.optimizers.find(leaf.optimizer);
  const std::uint64_t steps = optimizer == live.optimizers.end() ? live.steps : optimizer->second.steps;
  return live.saw_only_part() || (live.died && steps < 2);
}

inline constexpr std::string_view may_train_later_text =
    "The recording does not cover a whole run, so their training may start later.";

}  // namespace gradsan::rules
