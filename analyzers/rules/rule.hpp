// What a rule is made of, and what the rules share while they read one trace.
#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <tuple>

#include "analyzers/check/check.hpp"
#include "analyzers/state/exposure.hpp"

namespace gradsan::rules {

using state::Answer;
using state::Leaf;
using state::NodeState;
using state::Origin;
using state::Overwrite;
using state::Place;
using state::WriteRecord;
using trace::Id;
using trace::TensorRef;

struct Context {
  state::Live& live;
  state::Provenance& provenance;
  state::Exposure& exposure;
  std::optional<CheckResult> numbers;  // set before the rules finish, if gradients were checked
  bool linting = false;
  Report report;

  // Findings, also by rule, file, line and whether they are notes. A count of 0 withdraws one.
  std::deque<Finding> findings;
  std::map<std::tuple<std::string_view, Id, int, bool>, Finding*> by_line;
  std::set<std::tuple<std::string, Id>> listed_unchecked;

  // What a finding already explains, so that no later rule reports it again.
  std::map<Id, Finding*> explained_writes;     // by site
  std::map<Id, Finding*> explained_passes;     // whose gradient is wrong
  std::map<Id, Finding*> explained_functions;  // whose saved values are wrong
  std::map<std::string, Finding*> raised;      // exceptions, by message
  std::set<Id> explained_leaves;
  Finding* poisoned = nullptr;  // what put NaN into the parameters, which any later exception may come from
  std::map<Id, DataUse> data_verdicts;  // by the site of the `.data`
};

// One rule's work on one trace. It gets the events for which it has a public `on`.
class Check {
 public:
  Check(Context& shared, const RuleInfo& rule)
      : context(shared), live(shared.live), tables(shared.live.tables), rule_(rule) {}
  Check(const Check&) = delete;
  Check& operator=(const Check&) = delete;
  virtual ~Check() = default;

  // After the last event. Rules finish in the order of their list, causes before consequences.
  virtual void finish() {}

 protected:
  // The finding on the line of `site`. A repeat is only counted, and has its `message` set already.
  Finding& report(Id site, Id lib = 0) { return report(rule_.severity, site, lib); }
  Finding& report(Severity severity, Id site, Id lib = 0);
  // The same for an exception, which it explains.
  Finding& report(const trace::Error& error, Id site, Id lib = 0);
  void relate(Finding& finding, Id site, std::string message) const;
  void explain_failure(Finding& finding, const trace::Error& error) const;
  void leave_unchecked(std::string op, Id site, std::string reason);
  void blame_data(Id site, const Finding& finding);
  bool same_line(Id a, Id b) const;

  std::string line_of(Id site) const;  // "line 12", or "model.py:12" in another file than the program
  std::string shape_of(Id layout) const;
  std::string name_of(const Leaf& leaf) const;
  std::string op_of(const Origin& origin) const;  // between backticks, as are the next two
  std::string op_of(const NodeState& node) const;
  std::string describe(const WriteRecord& write) const;
  std::string describe(const TensorRef& t) const;  // by its name, or else its shape
  std::vector<std::string> names_of(const std::set<Id>& leaves) const;
  std::vector<std::string> parameters_below(Id node) const;

  Context& context;
  state::Live& live;
  const trace::Tables& tables;

 private:
  const RuleInfo& rule_;
};

std::string shape_text(const std::vector<std::int64_t>& sizes);
std::string bytes_text(std::int64_t bytes);
// "`a`, `b` and 3 more"
std::string list_text(const std::vector<std::string>& names);

struct Rule {
  RuleInfo info;
  std::unique_ptr<Check> (*start)(Context&, const RuleInfo&, state::Bus&) = nullptr;
};

template <class Derived>
std::unique_ptr<Check> start(Context& context, const RuleInfo& info, state::Bus& bus) {
  auto check = std::make_unique<Derived>(context, info);
  bus.subscribe(*check);
  return check;
}

// In the order in which they finish.
std::span<const Rule* const> rule_list();

}  // namespace gradsan::rules
