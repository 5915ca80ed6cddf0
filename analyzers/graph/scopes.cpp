// Puts each entry into the call of the module that it ran in.
#include <fmt/core.h>

#include <algorithm>

#include "analyzers/graph/history.hpp"

namespace gradsan::graph {
namespace {

constexpr std::size_t deepest_module = 64;  // also ends a cycle of parents in a malformed trace

struct ScopeKey {
  Id module = 0;
  Id pass = 0;
  bool earlier = false;

  bool operator==(const ScopeKey&) const = default;
};

class ScopeAssigner {
 public:
  ScopeAssigner(History& history, const trace::Tables& tables, const std::vector<bool>& drawn)
      : history_(history), entries_(history.entries), tables_(tables), drawn_(drawn) {}

  std::vector<Scope> run() {
    infer_modules();
    number_calls();
    return std::move(scopes_);
  }

 private:
  std::vector<Id> module_path(Id module) const {
    std::vector<Id> path;
    for (; module != 0 && path.size() < deepest_module; module = tables_.modules[module].parent)
      path.push_back(module);
    std::ranges::reverse(path);
    return path;
  }

  Id module_between(const Entry& before, const Entry& cut, const Entry& after) const {
    const std::vector<Id> first = module_path(before.module);
    const std::vector<Id> second = module_path(after.module);
    auto depth = static_cast<std::size_t>(std::ranges::mismatch(first, second).in1 - first.begin());
    // Different ops from one expression are a library's module, and the user's cut lies between two calls of
    // it.
    const bool two_calls = before.module == after.module && before.vertex.site == after.vertex.site &&
                           before.vertex.name != after.vertex.name && cut.vertex.site != after.vertex.site;
    if (two_calls && depth > 0) --depth;
    return depth == 0 ? 0 : first[depth - 1];
  }

  // Cuts and writes belong to the innermost module that holds the ops before and after them.
  void infer_modules() {
    const Entry* before = nullptr;
    std::vector<Index> waiting;
    for (Index index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      if (!entry.knows_module) {
        if (drawn_[index] && (entry.vertex.kind == Kind::cut || entry.vertex.kind == Kind::write))
          waiting.push_back(index);
        continue;
      }
      if (before != nullptr) {
        for (const Index cut : waiting) entries_[cut].module = module_between(*before, entries_[cut], entry);
      }
      waiting.clear();
      before = &entry;
    }
  }

  Index add_scope(Scope scope, Index parent) {
    scope.parent = parent;
    scopes_.push_back(std::move(scope));
    return scopes_.size() - 1;
  }

  // The scopes around an entry, outermost first.
  std::vector<ScopeKey> keys_of(const Entry& entry) const {
    std::vector<ScopeKey> keys;
    if (entry.after_pass < history_.after_pass && entry.knows_module) keys.push_back({.earlier = true});
    if (entry.inside_pass != 0 && entry.inside_pass != history_.pass) {
      keys.push_back({.pass = entry.inside_pass});
    } else {
      for (const Id module : module_path(entry.module)) keys.push_back({.module = module});
    }
    return keys;
  }

  Scope scope_for(const ScopeKey& key) const {
    if (key.earlier) return {"", "computed before an earlier backward pass"};
    if (key.pass != 0) return {fmt::format("pass {}", key.pass), "autograd.grad"};
    return {tables_.modules[key.module].name, tables_.modules[key.module].type, 0, key.module};
  }

  // A call of a module ends at the first op outside it, even one that is not drawn.
  void number_calls() {
    scopes_.emplace_back();
    std::vector<std::pair<ScopeKey, Index>> open;
    for (Index index = 0; index < entries_.size(); ++index) {
      Entry& entry = entries_[index];
      const Kind kind = entry.vertex.kind;
      const bool drawn = drawn_[index] && kind != Kind::input && kind != Kind::parameter;
      if (!drawn && (open.empty() || !entry.knows_module || entry.in_function)) continue;
      const std::vector<ScopeKey> keys = keys_of(entry);
      std::size_t depth = 0;
      while (depth < open.size() && depth < keys.size() && open[depth].first == keys[depth]) ++depth;
      open.resize(depth);
      if (!drawn) continue;
      for (; depth < keys.size(); ++depth) {
        open.emplace_back(keys[depth],
                          add_scope(scope_for(keys[depth]), open.empty() ? 0 : open.back().second));
      }
      entry.vertex.scope = open.empty() ? 0 : open.back().second;
    }
  }

  const History& history_;
  std::vector<Entry>& entries_;
  const trace::Tables& tables_;
  const std::vector<bool>& drawn_;
  std::vector<Scope> scopes_;
};

}  // namespace

std::vector<Scope> assign_scopes(History& history, const trace::Tables& tables,
                                 const std::vector<bool>& drawn) {
  return ScopeAssigner(history, tables, drawn).run();
}

}  // namespace gradsan::graph
