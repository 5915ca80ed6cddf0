#include "analyzers/check/forward_builder.hpp"

#include <algorithm>

#include "analyzers/check/dataflow.hpp"
#include "analyzers/check/op_traits.hpp"

namespace gradsan::check {

using Link = Operand::Link;

ForwardBuilder::ForwardBuilder(const trace::Function& function, std::vector<Operand> inputs,
                               const trace::Tables& tables)
    : tables_(tables), step_(std::make_shared<Step>()) {
  step_->kind = Step::Kind::function;
  step_->id = function.id;
  step_->site = function.site;
  step_->in = std::move(inputs);
  step_->body = std::make_unique<Body>(Body{.name = function.name, .backward_site = function.backward_site});
  for (const Operand& input : step_->in) {
    const auto same = std::ranges::find_if(step_->body->entries, [&](const StepPtr& earlier) {
      return earlier->out[0].tensor == input.ref.tensor;
    });
    if (same != step_->body->entries.end()) {
      step_->body->entries.push_back(StepPtr(*same));
      continue;
    }
    auto entry = std::make_shared<Step>();
    entry->kind = Step::Kind::copy;
    entry->order = next_order();
    entry->id = function.id;
    entry->site = function.site;
    entry->in = {input};
    entry->out = {input.ref};
    entry->into = {Step::fresh};
    scope_.join(input.ref, std::make_shared<Family>(Family{.latest = {entry, 0}, .tracked = true}));
    step_->body->entries.push_back(std::move(entry));
  }
}

// A hidden link is a choice: a mask, an index or a random draw that depends on an input, or what is made of
// choices alone.
Operand ForwardBuilder::operand(const TensorRef& ref, Id moment) const {
  Operand result{.ref = ref, .moment = moment};
  const FamilyPtr family = scope_.family({.tensor = ref.tensor, .storage = ref.storage, .base = ref.base});
  if (!family || !family->latest) return result;
  result.link = family->tracked ? Link::computed : Link::hidden;
  result.source = family->latest;
  return result;
}

void ForwardBuilder::add(const trace::Op& op) {
  const trace::Def& def = tables_.defs[op.def];
  const auto plain = [](const TensorRef& ref) {
    return TensorRef{.tensor = ref.tensor, .storage = ref.storage};
  };
  if (const TensorRef* viewed = viewed_operand(op, def)) {
    const FamilyPtr family = scope_.family(plain(*viewed));
    for (const TensorRef& out : op.out) {
      if (family) scope_.join(out, family);
    }
    return;
  }
  const std::string_view name = functional_name(def);
  if (ignores_values(name) || (!op.written.empty() && changes_only_layout(name))) return;

  const StepPtr step = step_for(op);
  for (const TensorRef& ref : op.in) step->in.push_back(operand(ref, op.id));
  if (std::ranges::none_of(step->in, [](const Operand& in) { return in.link != Link::none; })) return;
  const bool differentiable = std::ranges::any_of(step->in, &Operand::tracked) &&
                              (name == "native_dropout" || !draws_randomly(def, op.args));
  step_->body->samples |= !differentiable && draws_randomly(def, op.args) && name != "bernoulli";
  if (op.out.empty() && !op.written.empty()) obscure("`" + def.name + "` writes a list of tensors");
  for (std::size_t i = 0; i < op.out.size(); ++i) {
    const TensorRef& out = op.out[i];
    FamilyPtr family = step->into[i] == Step::fresh ? nullptr : scope_.family(plain(out));
    if (!family) family = std::make_shared<Family>();
    family->tracked |= differentiable && tables_.layouts[out.layout].floating;
    family->latest = {step, i};
    scope_.join(out, family);
  }
}

void ForwardBuilder::add(const trace::Cut& cut) {
  const FamilyPtr family = scope_.family({.tensor = cut.from.tensor, .storage = cut.from.storage});
  if (!family) return;
  if (cut.to.storage == cut.from.storage) {
    scope_.join(cut.to, family);
  } else {
    obscure_if_linked(cut.from, "it copies a value with `torch.tensor`");
  }
}

void ForwardBuilder::obscure(const std::string& reason) {
  if (step_->body->opaque.empty()) step_->body->opaque = reason;
}

void ForwardBuilder::obscure_if_linked(const TensorRef& ref, const std::string& reason) {
  const Operand value = operand(ref, 0);
  if (value.link != Link::computed || !tables_.layouts[ref.layout].floating) return;
  const auto& entries = step_->body->entries;
  const auto entry = std::ranges::find(entries, value.source.step);
  if (entry == entries.end() || (*entry)->in[0].tracked()) obscure(reason);
}

const StepPtr& ForwardBuilder::finish(const trace::FunctionEnd& end) {
  if (!end.opaque.empty()) step_->body->opaque = end.opaque;
  step_->out = end.out;
  for (const TensorRef& out : end.out) {
    step_->body->results.push_back(operand(out, 0));
    const auto input =
        std::ranges::find(step_->in, out.tensor, [](const Operand& in) { return in.ref.tensor; });
    const bool dirty = input != step_->in.end() && std::ranges::count(end.dirty, out.tensor) > 0;
    step_->into.push_back(dirty ? static_cast<std::size_t>(input - step_->in.begin()) : Step::fresh);
  }
  return step_;
}

}  // namespace gradsan::check
