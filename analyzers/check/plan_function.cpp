// A custom Function on its own: its forward from the recorded inputs, weighted by the gradient that it
// received.
#include <algorithm>

#include "analyzers/check/op_traits.hpp"
#include "analyzers/check/planner.hpp"

namespace gradsan::check {
namespace {

using Role = Pass::Role;
using When = Values::When;

class FunctionPlanner : Planner {
 public:
  FunctionPlanner(const Pass& pass, const Step& function, const trace::Tables& tables, Values& values,
                  Choices choices)
      : Planner(pass, tables, values, choices), function_(function), free_(choices == Choices::free) {}

  Program plan() {
    const Body& body = *function_.body;
    if (!body.opaque.empty()) throw Unverifiable(body.opaque);
    std::vector<const Operand*> results;
    for (std::size_t i = 0; i < body.results.size(); ++i) {
      if (incoming(i) != nullptr) results.push_back(&body.results[i]);
    }
    for (std::size_t i = 0; i < body.entries.size(); ++i) add_entry(i);
    emit_sources(results);
    for (std::size_t i = 0; i < body.results.size(); ++i) add_seed(i);
    program_.roundoff = std::max(program_.roundoff, body.saved_roundoff);
    return finish();
  }

 private:
  const trace::Gradient* incoming(std::size_t output) const {
    return pass_.gradient(Role::incoming, function_.id, output);
  }
  bool is_entry(const Step& step) const { return step.kind == Step::Kind::copy && step.id == function_.id; }

  bool follows(const Operand& operand) const override {
    if (operand.link == Operand::Link::computed) return true;
    return free_ && operand.source && !is_given(*operand.source.step, tables_);
  }

  std::vector<const Operand*> operands(const Step& step) const override {
    std::vector<const Operand*> all;
    if (is_entry(step)) return all;
    for (const Operand& operand : step.in) all.push_back(&operand);
    return all;
  }

  void emit(const Step& step) override {
    if (is_entry(step)) return;
    if (is_given(step, tables_)) throw Unverifiable("the engine lacks `" + tables_.defs[step.def].name + "`");
    emit_plain(step);
  }

  // A tensor that is passed twice has one entry, whose gradient is the sum of both.
  void add_entry(std::size_t input) {
    const auto& entries = function_.body->entries;
    const Step& entry = *entries[input];
    if (std::ranges::find(entries, entries[input]) != entries.begin() + static_cast<std::ptrdiff_t>(input))
      return;
    const TensorRef& ref = entry.out[0];
    std::vector<Target::Term> terms;
    for (std::size_t i = input; i < entries.size(); ++i) {
      const trace::Gradient* outgoing = pass_.gradient(Role::outgoing, function_.id, i);
      if (entries[i].get() == &entry && outgoing != nullptr)
        terms.push_back({outgoing, Geometry::of(layout(ref), 0)});
    }
    // A pass that asks for some gradients drops the others, so that only elsewhere does none mean zero.
    if (entry.in[0].tracked() && (!terms.empty() || pass_.inputs.empty())) {
      const std::size_t target = add_target(Target::Kind::entry, ref, &function_, input);
      program_.targets[target].recorded = std::move(terms);
      define(entry, 0, variable(function_.id, When::before, ref, target, ref.offset));
    } else if (layout(ref).numel == 0 || values_.find(function_.id, When::before, ref) != nullptr) {
      define(entry, 0, constant(function_.id, When::before, ref));
    }
  }

  void add_seed(std::size_t output) {
    const Operand& result = function_.body->results[output];
    if (incoming(output) == nullptr) return;
    if (result.link == Operand::Link::none) program_.doubt = "its ops do not show how an output is computed";
    if (!follows(result)) return;
    const Tensor value = values_.load(recorded(function_.id, When::after, result.ref), result.ref);
    program_.seeds.push_back(
        {.read = read(result), .weight = values_.load(*incoming(output)), .output = value});
  }

  const Step& function_;
  bool free_;
};

}  // namespace

Program plan_function(const Pass& pass, const Step& function, const trace::Tables& tables, Values& values,
                      Choices choices) {
  return FunctionPlanner(pass, function, tables, values, choices).plan();
}

}  // namespace gradsan::check
