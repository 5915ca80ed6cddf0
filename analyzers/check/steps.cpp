#include "analyzers/check/steps.hpp"

#include <unordered_set>

namespace gradsan::check {
namespace {

void take_sources(Step& step, std::vector<StepPtr>& pending) {
  const auto take = [&](StepPtr& source) {
    if (source) pending.push_back(std::move(source));
  };
  for (Operand& operand : step.in) {
    take(operand.source.step);
    for (Origin& origin : operand.origins) take(origin.function);
  }
  if (!step.body) return;
  for (StepPtr& entry : step.body->entries) take(entry);
  for (Operand& result : step.body->results) take(result.source.step);
}

}  // namespace

// A chain of steps can be deeper than the stack.
Step::~Step() {
  std::vector<StepPtr> pending;
  take_sources(*this, pending);
  while (!pending.empty()) {
    const StepPtr last = std::move(pending.back());
    pending.pop_back();
    if (last.use_count() == 1) take_sources(*last, pending);
  }
}

std::string engine_failure(std::string_view message) {
  if (message.find("out of memory") == std::string_view::npos)
    return "the engine cannot replay it: " + std::string(message);
  return "the pass is too large to replay in the memory allowed; see --replay-memory";
}

std::vector<TensorRef> leaves_behind(const Operand& operand) {
  std::map<Id, TensorRef> leaves;
  std::unordered_set<const Step*> seen;
  std::vector<const Operand*> pending{&operand};
  while (!pending.empty()) {
    const Operand& next = *pending.back();
    pending.pop_back();
    if (next.leaf) {
      leaves.emplace(next.leaf->tensor, *next.leaf);
    } else if (next.link == Operand::Link::computed && seen.insert(next.source.step.get()).second) {
      for (const Operand& earlier : next.source.step->in) pending.push_back(&earlier);
    }
  }
  std::vector<TensorRef> result;
  result.reserve(leaves.size());
  for (const auto& [id, leaf] : leaves) result.push_back(leaf);
  return result;
}

}  // namespace gradsan::check
