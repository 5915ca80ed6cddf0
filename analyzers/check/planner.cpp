#include "analyzers/check/planner.hpp"

#include <algorithm>
#include <unordered_set>

#include "analyzers/check/op_traits.hpp"
#include "engine/registry.hpp"
#include "gradsan/ops.hpp"

namespace gradsan::check {
namespace {

using When = Values::When;

constexpr std::int64_t most_elements = std::int64_t{1} << 33;
constexpr double tensor_core_roundoff = 0x1p-11;  // GPUs may multiply float32 matrices in TensorFloat-32

}  // namespace

bool touches_complex(const Step& step, const trace::Tables& tables) {
  const auto complex = [&](const TensorRef& ref) { return is_complex(tables.layouts[ref.layout].dtype); };
  return std::ranges::any_of(step.out, complex) || std::ranges::any_of(step.in, complex, &Operand::ref);
}

bool reads_sparse(const Step& step, const trace::Tables& tables) {
  return std::ranges::any_of(
      step.in, [&](const Operand& operand) { return tables.layouts[operand.ref.layout].dtype == "sparse"; });
}

bool is_given(const Step& step, const trace::Tables& tables) {
  if (step.kind != Step::Kind::op) return step.kind == Step::Kind::function;
  const trace::Def& def = tables.defs[step.def];
  const std::string_view name = functional_name(def);
  if (touches_complex(step, tables) || (reads_sparse(step, tables) && !def.view)) return true;
  return name != "native_dropout" && (find_op(name) == nullptr || draws_randomly(def, step.args));
}

Planner::Planner(const Pass& pass, const trace::Tables& tables, Values& values, Choices choices)
    : pass_(pass), tables_(tables), values_(values), choices_(choices) {
  if (pass.values_lost) throw Unverifiable("the values file reached its limit");
  program_.tables = &tables;
  program_.doubt = pass.doubt;
}

void Planner::emit_sources(std::vector<const Operand*> pending) {
  std::vector<const Step*> steps;
  std::unordered_set<const Step*> seen;
  while (!pending.empty()) {
    const Operand& operand = *pending.back();
    pending.pop_back();
    const Step* step = operand.source.step.get();
    if (step == nullptr || !follows(operand) || !seen.insert(step).second) continue;
    steps.push_back(step);
    for (const Operand* earlier : operands(*step)) pending.push_back(earlier);
  }
  std::ranges::sort(steps, {}, &Step::order);
  for (const Step* step : steps) {
    try {
      emit(*step);
    } catch (Unverifiable& failure) {
      if (failure.step == nullptr) failure.step = step;
      throw;
    }
  }
}

Read Planner::read(const Operand& operand) {
  if (operand.link == Operand::Link::foreign) {
    throw Unverifiable("an operand's graph was built out of the recorder's sight");
  }
  if (!operand.source || !follows(operand)) {
    return {constant(operand.moment, When::before, operand.ref), geometry(operand.ref)};
  }
  const auto found = defined_.find({operand.source.step.get(), operand.source.output});
  if (found == defined_.end()) throw Unverifiable("the trace lacks the value of an operand");
  if (program_.slots[found->second].dtype != layout(operand.ref).dtype) {
    throw Unverifiable("a storage is read as two types");
  }
  if (layout(operand.ref).numel > most_elements) throw Unverifiable("a tensor is too large to replay");
  return {found->second, geometry(operand.ref), operand.link == Operand::Link::held, operand.at_cut};
}

const trace::Value& Planner::recorded(Id moment, When when, const TensorRef& ref) const {
  static const trace::Value nothing;
  widened(layout(ref).dtype);
  if (layout(ref).numel > most_elements) throw Unverifiable("a tensor is too large to replay");
  if (layout(ref).numel == 0) return nothing;
  const trace::Value* value = values_.find(moment, when, ref);
  if (value == nullptr) throw Unverifiable("the trace lacks the value of an operand");
  return *value;
}

std::size_t Planner::add_slot(Geometry place, const TensorRef& ref, Tensor value) {
  program_.slots.push_back({std::move(place), layout(ref).dtype, std::move(value)});
  return program_.slots.size() - 1;
}

std::size_t Planner::constant(Id moment, When when, const TensorRef& ref) {
  return variable(moment, when, ref, SIZE_MAX, 0);
}

std::size_t Planner::variable(Id moment, When when, const TensorRef& ref, std::size_t target,
                              std::int64_t target_offset) {
  const trace::Value& value = recorded(moment, when, ref);
  const auto [entry, added] =
      loaded_.try_emplace({value.pos, value.begin, value.size, layout(ref).dtype, target}, 0);
  if (!added) return entry->second;
  Geometry place = values_.geometry(value, layout(ref));
  Tensor loaded = values_.load(value, layout(ref));
  if (target == SIZE_MAX) return entry->second = add_slot(place, ref, loaded);

  if (!layout(ref).floating) throw Unverifiable("a tensor that requires grad is not of a floating type");
  // The value may span more than the target, such as the whole of a flat buffer of parameters.
  const std::int64_t begin = std::max(place.offset, target_offset);
  const std::int64_t end =
      std::min(place.offset + place.numel(), target_offset + program_.targets[target].geometry.span());
  const Geometry inside = Geometry::flat(begin, std::max<std::int64_t>(end - begin, 0));
  entry->second = add_slot(inside, ref, check::read(loaded, place, inside));
  if (inside.numel() > 0) add_variable({entry->second, target, begin - target_offset});
  program_.roundoff = std::max(program_.roundoff, roundoff(layout(ref).dtype));
  return entry->second;
}

void Planner::add_variable(const Variable& added) {
  program_.targets[added.target].variables.push_back(program_.variables.size());
  program_.variables.push_back(added);
}

std::size_t Planner::add_target(Target::Kind kind, const TensorRef& ref, const Step* step,
                                std::size_t index) {
  widened(layout(ref).dtype);
  program_.targets.push_back({kind, ref, Geometry::of(layout(ref), 0), step, index});
  return program_.targets.size() - 1;
}

Instruction& Planner::emit_plain(const Step& step) {
  Instruction instruction{
      .kind = step.kind == Step::Kind::op ? Instruction::Kind::call : Instruction::Kind::copy, .step = &step};
  for (const Operand& operand : step.in) instruction.in.push_back(read(operand));
  for (std::size_t i = 0; i < step.out.size(); ++i) instruction.out.push_back({.into = step.into[i]});
  if (instruction.kind == Instruction::Kind::call) hold_choices(instruction);
  return append(std::move(instruction));
}

Instruction& Planner::append(Instruction instruction) {
  const Step& step = *instruction.step;
  for (std::size_t i = 0; i < instruction.out.size(); ++i) {
    const TensorRef& ref = step.out[i];
    if (i == 0) widened(layout(ref).dtype);
    Instruction::Result& result = instruction.out[i];
    Geometry place = result.geometry = geometry(ref);
    if (result.into != Step::fresh) {
      const Read& old = instruction.in[result.into];
      const Geometry& whole = program_.slots[old.slot].geometry;
      result.geometry = old.geometry;
      place = whole.span() == old.geometry.numel() && whole.covers(old.geometry) && layout(ref).dense
                  ? old.geometry
                  : whole.flattened();
    }
    result.slot = add_slot(place, ref);
    define(step, i, result.slot);
    instruction.roundoff = std::max(instruction.roundoff, roundoff(layout(ref).dtype));
    if (!layout(ref).device.empty() && layout(ref).device != "cpu" && layout(ref).dtype == "float32" &&
        multiplies_matrices(functional_name(tables_.defs[step.def]))) {
      instruction.roundoff = tensor_core_roundoff;
    }
  }
  program_.roundoff = std::max(program_.roundoff, instruction.roundoff);
  return program_.instructions.emplace_back(std::move(instruction));
}

// A float64 replay can fall on the other side of a kink than the run did, so the run's choices are imposed.
void Planner::hold_choices(Instruction& instruction) {
  const Step& step = *instruction.step;
  const trace::Def& def = tables_.defs[step.def];
  const std::string_view name = functional_name(def);
  const auto result = [&](std::size_t i) {
    const trace::Value* value =
        i < step.out.size() ? values_.find(step.id, When::after, step.out[i]) : nullptr;
    return value == nullptr ? Tensor() : values_.load(*value, step.out[i]);
  };
  if (name == "native_dropout") {
    instruction.choice = result(1);
    if (!instruction.choice.defined()) throw Unverifiable("the trace lacks its mask");
    return;
  }
  if (choices_ == Choices::free) return;
  if (name == "relu") instruction.choice = result(0);
  if (name == "relu" && instruction.choice.defined()) instruction.choice = instruction.choice <= 0.0;
  if (selects_over(name) >= 0) instruction.choice = result(1);
  if (instruction.choice.defined()) return;

  instruction.kink = has_kink(def, step.args) || name == "relu" || selects_over(name) >= 0;
  instruction.anchors.resize(step.in.size());
  for (std::size_t i = 0; i < step.in.size(); ++i) {
    const Operand& operand = step.in[i];
    if (!operand.source || !follows(operand) || !layout(operand.ref).floating) continue;
    const trace::Value* value = values_.find(step.id, When::before, operand.ref);
    if (value == nullptr || !(value->choice || instruction.kink)) continue;
    instruction.anchors[i] = values_.load(*value, operand.ref);
    instruction.kink = true;
  }
}

Program Planner::finish() {
  for (std::size_t i = 0; i < program_.instructions.size(); ++i) {
    for (const Read& operand : program_.instructions[i].in) program_.slots[operand.slot].last_use = i;
  }
  for (const Seed& seed : program_.seeds) {
    program_.slots[seed.read.slot].last_use = SIZE_MAX;
    if (seed.weight.numel() != seed.read.geometry.numel()) {
      throw Unverifiable("a recorded gradient has another shape than its tensor");
    }
  }
  for (Seed& seed : program_.seeds) seed.weight = seed.weight.reshape(seed.read.geometry.sizes);
  return std::move(program_);
}

}  // namespace gradsan::check
