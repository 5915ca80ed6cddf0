// Chooses the part of a history that led to its pass.
#include <algorithm>

#include "analyzers/graph/history.hpp"
#include "analyzers/graph/marks.hpp"
#include "analyzers/graph/pass_graph.hpp"

namespace gradsan::graph {
namespace {

constexpr std::size_t most_unused_parameters = 8;

struct Facts {
  bool data = false;   // comes from outside the modules
  bool model = false;  // depends on a parameter, or on data and a frozen weight
  bool story = false;  // is marked, or computed from something that is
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
    std::vector<bool> drawn(entries_.size());
    for (Index index = 0; index < entries_.size(); ++index) drawn[index] = facts_[index].followed;
    pass_.scopes = assign_scopes(history_, tables_, drawn);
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
      facts.story = pinned(entry.vertex);
      bool reads_weight = false;
      for (const Operand& operand : entry.operands) {
        facts.data = facts.data || facts_[operand.from].data;
        facts.model = facts.model || facts_[operand.from].model;
        facts.story = facts.story || facts_[operand.from].story;
        const Entry& source = entries_[operand.from];
        const bool view = source.vertex.kind == Kind::view && !source.operands.empty();
        reads_weight = reads_weight || named_input(view ? source.operands[0].from : operand.from);
      }
      if (entry.operands.empty())
        facts.data = !entry.filler && entry.module == 0 && entry.inside_pass == 0 && !named_input(index);
      facts.model = facts.model || entry.vertex.kind == Kind::parameter || (reads_weight && facts.data);
    }
  }

  void keep(Index index) { facts_[index].needed = facts_[index].followed = true; }

  void seed() {
    bool any_model = false;
    for (Index index = 0; index < entries_.size(); ++index) {
      if (pinned(entries_[index].vertex)) keep(index);
      any_model = any_model || (tracked(index) && is_current_op(index));
    }
    if (history_.backward != none) {
      keep(history_.backward);
      return;
    }
    constants_ = constants_ || !any_model;
    for (Index index = 0; index < entries_.size(); ++index) {
      if (is_current_op(index) && (tracked(index) || constants_)) keep(index);
    }
  }

  bool tracked(Index index) const {
    return std::ranges::any_of(entries_[index].operands, &Operand::carries_gradient);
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
    return facts_[operand.from].model || facts_[operand.from].story || constants_ || leads_to_mark;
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

    return vertex;
  }

  void copy() {
    Graph& graph = pass_.graph;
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
};

}  // namespace

void select_vertices(History&& history, bool constants, PassGraph& pass) {
  Selector(history, constants, pass).run();
}

}  // namespace gradsan::graph
