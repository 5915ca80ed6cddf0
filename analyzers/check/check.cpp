#include "analyzers/check/check.hpp"

#include <algorithm>

#include "analyzers/check/checks.hpp"
#include "analyzers/check/op_traits.hpp"
#include "analyzers/trace/reader.hpp"
#include "engine/registry.hpp"

namespace gradsan {
namespace check {
namespace {

// Runs `check`, and returns why it could not decide, or nothing if it did.
template <class Check>
std::optional<Unverifiable> attempt(const Check& check) {
  try {
    check();
    return {};
  } catch (const Unverifiable& failure) {
    return failure;
  } catch (const Error& error) {
    return Unverifiable(engine_failure(error.what()));
  } catch (const std::bad_alloc&) {
    return Unverifiable(engine_failure("out of memory"));
  }
}

// How the steps whose outputs were taken from the trace came out.
struct Tally {
  std::uint64_t given = 0;
  std::uint64_t replayed = 0;
  std::uint64_t probed = 0;
};

void check_given(const Setting& setting, const Step& step, Tally& tally) {
  const trace::Def& def = setting.tables.defs[step.def];
  if (functional_name(def) == "bernoulli") return;
  ++tally.given;
  std::string reason = def.random ? "it draws random numbers" : "the engine lacks this op";
  if (touches_complex(step, setting.tables)) reason = "the engine has no complex tensors";
  if (step.body) {
    const auto failure = attempt([&] { check_function(setting, step); });
    if (!failure) {
      ++tally.replayed;
      return;
    }
    reason = failure->what();
  }
  if (judge_probes(setting, step, reason) != Verdict::inconclusive) {
    ++tally.probed;
    return;
  }
  for (const Operand& operand : step.in)
    setting.ledger.downgrade(leaves_behind(operand), Verdict::inconclusive);
}

void check_pass(const Setting& setting) {
  const Pass& pass = setting.pass;
  std::set<Origin> origins;
  const auto failure = attempt([&] { check_graph(setting, origins); });
  if (failure) setting.ledger.unchecked(pass, failure->step, failure->what());
  Tally tally;
  for (auto entry = pass.ran.rbegin(); entry != pass.ran.rend(); ++entry) {
    if (is_given(*entry->second, setting.tables)) check_given(setting, *entry->second, tally);
  }
  if (const auto hidden = attempt([&] { check_hidden(setting, origins); })) {
    setting.ledger.unchecked(pass, hidden->step, hidden->what());
  }

  CheckResult& result = setting.ledger.result();
  const std::uint64_t replayed =
      tally.replayed + (failure ? 0 : pass.nodes - std::min(pass.nodes, tally.given));
  result.coverage.nodes += pass.nodes;
  result.coverage.replayed += replayed;
  result.coverage.probed += tally.probed;
  if (!failure) result.passes.insert(pass.event.id);
  if ((!failure || replayed + tally.probed > 0) && pass.event.parent == 0) ++result.coverage.checked_passes;
}

}  // namespace
}  // namespace check

CheckResult check_gradients(const std::filesystem::path& trace, const AnalysisOptions& options) {
  trace::Tables tables;
  check::Values values(trace, tables);
  check::History history(tables, values);
  trace::read_trace(trace, tables, history);
  limit_tensor_memory(options.replay_memory);
  check::Ledger ledger(tables, history);
  const auto& passes = history.passes();
  for (std::size_t i = 0; i < passes.size(); ++i) {
    if (options.progress) options.progress(i, passes.size());
    check::check_pass({passes[i], tables, history, values, ledger, options.seed});
  }
  if (options.progress) options.progress(passes.size(), passes.size());
  return ledger.finish();
}

}  // namespace gradsan
