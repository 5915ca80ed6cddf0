// Chooses the part of a history that led to its pass, and puts each entry into its module.
#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "analyzers/graph/history.hpp"
#include "analyzers/graph/marks.hpp"
#include "analyzers/graph/pass_graph.hpp"

namespace gradsan::graph {
namespace {

constexpr std::size_t deepest_module = 64;  // also ends a cycle of parents in a malformed trace
constexpr std::size_t most_unused_parameters = 8;

struct Facts {
  bool data = false;   // comes from outside the modules
  bool model = false;  // depends on a parameter, or on data and a frozen weight
  bool needed = false;
  bool followed = false;  // its own operands are drawn too
};

class Selector {
 public:
  Selector(History& history, bool constants, PassGraph& pass)
      : history_(history),
        entries_(history.entries),
        tables_(*pass.tables),
        pass_(pass),
        constants_(constants),
        facts_(entries_.size()) {}

  void run() {
    classify();
    seed();
    follow();
    infer_modules();
    copy();
  }

 private:
  bool named_input(Index index) const {
    const Vertex& vertex = entries_[index].vertex;
    return vertex.kind == Kind::input && !tables_.name(vertex.tensor).empty();
  }

  void classify() {
    for (Index index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      Facts& facts = facts_[index];
      bool reads_weight = false;
      for (const Operand& operand : entry.operands) {
        facts.data = facts.data || facts_[operand.from].data;
        facts.model = facts.model || facts_[operand.from].model;
        const Entry& source = entries_[operand.from];
        const bool view = source.vertex.kind == Kind::view && !source.operands.empty();
        reads_weight = reads_weight || named_input(view ? source.operands[0].from : operand.from);
      }
      if (entry.operands.empty())
        facts.data = entry.module == 0 && entry.inside_pass == 0 && !named_input(index);
      facts.model = facts.model || entry.vertex.kind == Kind::parameter || (reads_weight && facts.data);
    }
  }

  void keep(Index index) { facts_[index].needed = facts_[index].followed = true; }

  void seed() {
    bool any_model = false;
    for (Index index = 0; index < entries_.size(); ++index) {
      if (pinned(entries_[index].vertex)) keep(index);
      any_model = any_model || (facts_[index].model && is_current_op(index));
    }
    if (history_.backward != none) {
      keep(history_.backward);
      return;
    }
    constants_ = constants_ || !any_model;
    for (Index index = 0; index < entries_.size(); ++index) {
      if (is_current_op(index) && (facts_[index].model || constants_)) keep(index);
    }
  }

  bool is_current_op(Index index) const {
    const Entry& entry = entries_[index];
    return entry.knows_module && !entry.in_function && entry.after_pass == history_.after_pass;
  }

  bool worth_following(const Entry& user, const Operand& operand) const {
    const Entry& source = entries_[operand.from];
    if (source.vertex.kind == Kind::parameter) return true;
    if (operand.carries_gradient && facts_[operand.from].model) return true;
    // Without a gradient, the trail ends at the previous pass; it would otherwise lead through the whole run.
    if (source.after_pass < user.after_pass && operand.kind != EdgeKind::saved) return false;
    const bool leads_to_mark = pinned(user.vertex) && source.vertex.kind == Kind::view;
    return facts_[operand.from].model || constants_ || leads_to_mark;
  }

  void follow() {
    for (Index index = entries_.size(); index-- > 0;) {
      Entry& entry = entries_[index];
      if (!facts_[index].followed) continue;
      if (entry.vertex.kind == Kind::parameter) {
        // How a parameter was initialised matters only if it was cut from the graph of this pass.
        std::erase_if(entry.operands, [&](const Operand& operand) {
          const bool recent =
              entries_[operand.from].after_pass == history_.after_pass && facts_[operand.from].model;
          return !facts_[operand.from].followed && !(recent && tables_.name(entry.vertex.tensor).empty());
        });
      }
      for (const Operand& operand : entry.operands) {
        facts_[operand.from].needed = true;
        if (worth_following(entry, operand)) keep(operand.from);
      }
    }
    std::size_t unused = 0;
    for (Index index = 0; index < entries_.size(); ++index) {
      if (facts_[index].needed || entries_[index].vertex.marks.empty() || ++unused > most_unused_parameters)
        continue;
      entries_[index].operands.clear();
      keep(index);
    }
  }

  std::vector<Id> module_path(Id module) const {
    std::vector<Id> path;
    for (; module != 0 && path.size() < deepest_module; module = tables_.modules[module].parent)
      path.push_back(module);
    std::ranges::reverse(path);
    return path;
  }

  // Cuts and writes belong to the innermost module that holds the ops before and after them.
  void infer_modules() {
    Id before = 0;
    std::vector<Index> waiting;
    for (Index index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      if (!entry.knows_module) {
        if (facts_[index].followed && (entry.vertex.kind == Kind::cut || entry.vertex.kind == Kind::write))
          waiting.push_back(index);
        continue;
      }
      if (!waiting.empty()) {
        const std::vector<Id> first = module_path(before);
        const std::vector<Id> second = module_path(entry.module);
        const auto shared = std::ranges::mismatch(first, second).in1;
        for (const Index cut : waiting) entries_[cut].module = shared == first.begin() ? 0 : *(shared - 1);
        waiting.clear();
      }
      before = entry.module;
    }
  }

  Index child_scope(Index parent, Id key, Scope scope) {
    const auto [found, added] = scope_by_key_.try_emplace({parent, scope.module, key}, pass_.scopes.size());
    scope.parent = parent;
    if (added) pass_.scopes.push_back(std::move(scope));
    return found->second;
  }

  Index scope_of(const Entry& entry) {
    Index scope = 0;
    if (entry.after_pass < history_.after_pass && entry.knows_module) {
      scope = child_scope(scope, 0, {"", "computed before an earlier pass"});
    }
    if (entry.inside_pass != 0 && entry.inside_pass != history_.pass) {
      return child_scope(scope, entry.inside_pass,
                         {fmt::format("pass {}", entry.inside_pass), "autograd.grad"});
    }
    for (const Id id : module_path(entry.module)) {
      scope = child_scope(scope, id, {tables_.modules[id].name, tables_.modules[id].type, 0, true});
    }
    return scope;
  }

  Vertex vertex_of(Index index) {
    Entry& entry = entries_[index];
    Vertex vertex = std::move(entry.vertex);
    if (!facts_[index].followed && vertex.kind != Kind::input) {
      vertex.layouts.resize(std::min<std::size_t>(vertex.layouts.size(), 1));
      vertex = {.kind = Kind::input,
                .detail = facts_[index].model ? "from an earlier pass" : "",
                .site = vertex.site,
                .layouts = std::move(vertex.layouts),
                .marks = std::move(vertex.marks)};
    }
    if (vertex.tensor != 0) vertex.name = tables_.name(vertex.tensor);
    vertex.data = vertex.kind == Kind::input && (facts_[index].data || facts_[index].model);
    vertex.scope = scope_of(entry);
    return vertex;
  }

  void copy() {
    Graph& graph = pass_.graph;
    pass_.scopes.emplace_back();
    std::vector<Index> numbers(entries_.size(), none);
    Index count = 0;
    for (Index index = 0; index < entries_.size(); ++index) {
      if (facts_[index].needed) numbers[index] = count++;
    }
    graph = Graph(count);
    for (Index index = 0; index < entries_.size(); ++index) {
      if (!facts_[index].needed) continue;
      graph[numbers[index]] = vertex_of(index);
      if (!facts_[index].followed) continue;
      for (const Operand& operand : entries_[index].operands) {
        const bool gradient = operand.carries_gradient && facts_[operand.from].model;
        const EdgeKind kind =
            operand.kind == EdgeKind::gradient && !gradient ? EdgeKind::constant : operand.kind;
        boost::add_edge(numbers[operand.from], numbers[index], Edge{kind, gradient, {}}, graph);
      }
    }
  }

  History& history_;
  std::vector<Entry>& entries_;
  const trace::Tables& tables_;
  PassGraph& pass_;
  bool constants_;
  std::vector<Facts> facts_;
  std::map<std::tuple<Index, bool, Id>, Index> scope_by_key_;
};

}  // namespace

void select_vertices(History&& history, bool constants, PassGraph& pass) {
  Selector(history, constants, pass).run();
}

}  // namespace gradsan::graph
