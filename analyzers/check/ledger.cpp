#include "analyzers/check/ledger.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <cmath>

namespace gradsan::check {
namespace {

// `weights` in the line `weights = torch.randn(6, requires_grad=True)`.
std::string assigned_name(std::string_view line) {
  line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
  const std::string_view name = line.substr(0, line.find(" = "));
  const bool plain = name.size() < line.size() && std::ranges::all_of(
                                                      name,
                                                      [](unsigned char letter) {
                                                        return std::isalnum(letter) != 0 || letter == '_' ||
                                                               letter == '.' || letter >= 0x80;
                                                      });
  return plain ? std::string(name) : std::string();
}

int gravity(const HiddenEffect& effect) {
  if (effect.verdict == Verdict::fail) return effect.straight_through ? 1 : 3;
  return effect.verdict == Verdict::inconclusive ? 2 : 0;
}

}  // namespace

std::string Ledger::name_of(const Step& step) const {
  if (step.body) return step.body->name;
  return step.def != 0 ? tables_.defs[step.def].name : step.unrecorded ? "write" : "copy";
}

std::string Ledger::name_of(const TensorRef& leaf) const {
  if (!tables_.name(leaf.tensor).empty()) return std::string(tables_.name(leaf.tensor));
  const trace::Site& site = tables_.sites[history_.site_of_leaf(leaf.tensor)];
  if (std::string name = assigned_name(site.text); !name.empty()) return name;
  const std::string shape = fmt::format("tensor[{}]", fmt::join(tables_.layouts[leaf.layout].sizes, ", "));
  return site.line == 0 ? shape : fmt::format("{} of line {}", shape, site.line);
}

std::vector<std::string> Ledger::names_of(const std::vector<TensorRef>& leaves) const {
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const TensorRef& leaf : leaves) {
    if (std::string name = name_of(leaf); seen.insert(name).second) names.push_back(std::move(name));
  }
  return names;
}

void Ledger::unchecked(const Pass& pass, const Step* step, const std::string& reason) {
  const std::string name = step != nullptr ? name_of(*step) : "backward";
  const Id site = step != nullptr && step->site != 0 ? step->site : pass.event.site;
  if (listed_.emplace(name, site, reason).second) {
    result_.coverage.unchecked.push_back({name, tables_.location(site), reason});
  }
}

void Ledger::mismatch(const Pass& pass, const Step& step, Finding finding) {
  const auto [entry, added] = mismatches_.try_emplace(
      {name_of(step), finding.where.file, finding.where.line, finding.severity}, result_.mismatches.size());
  if (!added) {
    Finding& first = result_.mismatches[entry->second].finding;
    ++first.count;
    for (const std::string& name : finding.parameters) {
      if (std::ranges::count(first.parameters, name) == 0) first.parameters.push_back(name);
    }
    return;
  }
  finding.rule = "gradient-mismatch";
  finding.pass = pass.event.id;
  finding.moments = {step.id};
  if (step.node != 0) finding.nodes = {step.node};
  result_.mismatches.push_back({std::move(finding), pass.event.id, step.body ? step.id : 0});
}

void Ledger::effect(const Origin& origin, HiddenEffect effect) {
  auto& by_site = origin.kind == Origin::Kind::cut ? result_.cuts : result_.writes;
  const auto found = by_site.find(origin.site);
  if (found == by_site.end() || gravity(effect) > gravity(found->second))
    by_site[origin.site] = std::move(effect);
}

void Ledger::parameter(const TensorRef& leaf, const Comparison& gradient, Verdict verdict, bool informative) {
  ParameterResult now{name_of(leaf), tables_.layouts[leaf.layout].sizes, gradient.norm,
                      gradient.relative_error(), verdict};
  const auto [entry, added] = parameters_.try_emplace({now.name, now.sizes}, result_.parameters.size());
  if (added) result_.parameters.emplace_back();
  ParameterResult& kept = result_.parameters[entry->second];
  if (added || (informative && kept.verdict != Verdict::fail)) kept = std::move(now);
}

void Ledger::downgrade(const std::vector<TensorRef>& leaves, Verdict verdict) {
  for (const TensorRef& leaf : leaves) {
    const auto found = parameters_.find({name_of(leaf), tables_.layouts[leaf.layout].sizes});
    if (found == parameters_.end()) continue;
    ParameterResult& kept = result_.parameters[found->second];
    // Its reference started from the very gradient that is in doubt, so their agreement says nothing.
    if (kept.verdict == Verdict::pass) kept.relative_error = NAN;
    if (kept.verdict != Verdict::fail) kept.verdict = verdict;
  }
}

CheckResult Ledger::finish() {
  result_.coverage.gradients_checked = true;
  return std::move(result_);
}

}  // namespace gradsan::check
