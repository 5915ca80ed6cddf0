// The parameters that got no gradient in any pass, which two rules share.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gradsan::rules {

inline bool is_unapplied(const Leaf& leaf) {
  return leaf.rounds > 0 && !leaf.updated && !leaf.asked_for && !leaf.grad_read;
}

// The leaf that has got the gradients since this one stopped getting any, if no optimizer knows it. A copy
// that is made anew for each pass, of a parameter that never had a gradient, is a cut and no replacement.
inline const Leaf* successor_of(const state::Live& live, const Leaf& leaf) {
  const Leaf* next = live.leaves.find(leaf.replaced_by != 0 ? leaf.replaced_by : leaf.copied_to);
  if (next == nullptr || next->optimizer != 0 || leaf.last_pass != leaf.replaced_in) return nullptr;
  const bool took_over = is_unapplied(*next) && (leaf.had_gradient || next->rounds > 1);
  return leaf.replaced_by != 0 || took_over ? next : nullptr;
}

// Those that an optimizer holds, that required grad when it stepped, and that nothing has replaced.
inline bool is_starved(const state::Live& live, const Leaf& leaf) {
  if (leaf.optimizer == 0 || leaf.had_gradient || leaf.last_pass != 0 || leaf.replaced_by != 0) return false;
  return leaf.stepped && successor_of(live, leaf) == nullptr;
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
