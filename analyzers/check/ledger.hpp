// Gathers what the checks of a trace's passes find, each thing once.
#pragma once

#include <map>

#include "analyzers/check/check.hpp"
#include "analyzers/check/compare.hpp"
#include "analyzers/check/history.hpp"

namespace gradsan::check {

class Ledger {
 public:
  Ledger(const trace::Tables& tables, const History& history) : tables_(tables), history_(history) {}

  // A Function's or an op's name.
  std::string name_of(const Step& step) const;
  // A parameter's name, or else that of the variable it was assigned to, or its shape.
  std::string name_of(const TensorRef& leaf) const;
  std::vector<std::string> names_of(const std::vector<TensorRef>& leaves) const;

  // Without a step, it is the pass as a whole.
  void unchecked(const Pass& pass, const Step* step, const std::string& reason);
  void mismatch(const Pass& pass, const Step& step, Finding finding);
  void effect(const Origin& origin, HiddenEffect effect);
  // Only an informative result replaces that of an earlier pass.
  void parameter(const TensorRef& leaf, const Comparison& gradient, Verdict verdict, bool informative);
  // Their gradients passed through a step that is wrong or unchecked.
  void downgrade(const std::vector<TensorRef>& leaves, Verdict verdict);

  CheckResult& result() { return result_; }
  CheckResult finish();

 private:
  const trace::Tables& tables_;
  const History& history_;
  CheckResult result_;
  std::set<std::tuple<std::string, Id, std::string>> listed_;
  std::map<std::tuple<std::string, std::string, int, Severity>, std::size_t> mismatches_;
  std::map<std::pair<std::string, std::vector<std::int64_t>>, std::size_t> parameters_;
};

// What every check of one pass works with.
struct Setting {
  const Pass& pass;
  const trace::Tables& tables;
  const History& history;
  Values& values;
  Ledger& ledger;
  std::uint64_t seed;  // the user's
};

}  // namespace gradsan::check
