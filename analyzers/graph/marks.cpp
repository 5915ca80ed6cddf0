#include "analyzers/graph/marks.hpp"

#include <algorithm>
#include <ranges>
#include <tuple>
#include <unordered_set>

namespace gradsan::graph {
namespace {

using Role = Mark::Role;

// A finding may name every step of a loop; a few entries tell its story.
constexpr std::size_t most_named = 6;
constexpr std::size_t most_saved = 2;

class Marker {
 public:
  Marker(History& history, const trace::Tables& tables, const Finding& finding, std::size_t position)
      : history_(history),
        entries_(history.entries),
        tables_(tables),
        finding_(finding),
        position_(position) {}

  void mark_all(bool must_show) {
    if (must_show) find_named();
    Index guilty = find_guilty(must_show);
    if (guilty == none) return;
    guilty = first_real_cut(guilty);
    mark(guilty, Role::guilty, finding_.label);
    // They are told in the order of the run, so of two on the line of `backward` the last is this pass.
    for (const Related& related : std::views::reverse(finding_.related)) {
      Index index = among_named(related.where, guilty);
      if (index == none) index = search(related.where, guilty, must_show);
      if (index != none) mark(index, Role::related, related.message);
    }
    for (const Index index : named_) mark(index, Role::related, "");
    mark_overwritten(guilty);
    mark_parameters();
  }

 private:
  bool on_line(Index index, const Location& where) const {
    return graph::on_line(tables_, entries_[index].vertex.site, where);
  }

  bool marked(Index index) const {
    const std::vector<Mark>& marks = entries_[index].vertex.marks;
    return !marks.empty() && marks.back().finding == position_;
  }

  void mark(Index index, Role role, const std::string& caption) {
    if (!marked(index)) entries_[index].vertex.marks.push_back({position_, role, caption});
  }

  void find_named() {
    std::unordered_set<Id> sites;
    const auto add = [&](const std::unordered_map<Id, Index>& indices, Id id) {
      const auto found = indices.find(id);
      if (found == indices.end() || named_.size() == most_named) return;
      if (std::ranges::find(named_, found->second) != named_.end()) return;
      if (sites.insert(entries_[found->second].vertex.site).second || named_.size() < 3)
        named_.push_back(found->second);
    };
    for (const Id moment : finding_.moments) add(history_.by_moment, moment);
    for (const Id node : finding_.nodes) add(history_.by_node, node);
  }

  Index among_named(const Location& where, Index except) const {
    const auto found = std::ranges::find_if(
        named_, [&](Index index) { return index != except && !marked(index) && on_line(index, where); });
    return found == named_.end() ? none : *found;
  }

  // The entry that best stands for a place: a pass, a step or a parameter and not the ops that make it, then
  // one of this pass, with the same span, and the outermost call there.
  Index search(const Location& where, Index except, bool in_any_pass) const {
    if (except != none && on_line(except, where) && same_span(except, where)) return none;
    Index best = none;
    std::tuple<bool, bool, bool, bool, bool> best_rank;
    bool in_first_run = false;
    for (Index index = 0; index < entries_.size(); ++index) {
      const Entry& entry = entries_[index];
      if (entry.vertex.site == 0) continue;
      const bool current = entry.after_pass == history_.after_pass;
      if (marked(index) || !on_line(index, where) || (!current && !in_any_pass)) {
        in_first_run = false;
        continue;
      }
      const std::tuple rank(
          index == history_.backward, entry.raised && finding_.explains_failure && except == none,
          (entry.vertex.kind == Kind::event && !entry.raised) || entry.vertex.kind == Kind::parameter,
          current, same_span(index, where));
      const bool follows = entry.after_pass < history_.after_pass || in_first_run;
      if (best == none || rank > best_rank || (rank == best_rank && follows && entry.inside_pass == 0)) {
        best = index;
        best_rank = rank;
        in_first_run = true;
      }
    }
    return best;
  }

  bool same_span(Index index, const Location& where) const {
    const trace::Site& site = tables_.sites[entries_[index].vertex.site];
    return site.col == where.column && site.end_col == where.end_column;
  }

  Index find_guilty(bool must_show) {
    if (!named_.empty()) {
      // A Function is blamed at its backward, which is not where it was called.
      if (on_line(named_[0], finding_.where) || entries_[named_[0]].vertex.kind == Kind::function)
        return named_[0];
      if (const Index index = among_named(finding_.where, none); index != none) return index;
    }
    if (const Index index = search(finding_.where, none, must_show); index != none || !must_show)
      return index;
    Entry entry;
    entry.vertex.kind = Kind::event;
    entry.after_pass = history_.after_pass;
    entries_.push_back(std::move(entry));
    return entries_.size() - 1;
  }

  // In a loop, the first cut on a line often takes an initial state, which has no gradient to lose.
  Index first_real_cut(Index guilty) {
    if (entries_[guilty].vertex.kind != Kind::cut) return guilty;
    for (Index index = guilty; index < std::min(history_.backward, entries_.size()); ++index) {
      const Entry& entry = entries_[index];
      if (entry.vertex.kind != Kind::cut || entry.vertex.site != entries_[guilty].vertex.site ||
          entry.operands[0].kind != EdgeKind::cut)
        continue;
      std::erase(named_, guilty);
      return index;
    }
    return guilty;
  }

  // Joins a write to the saved tensors that it changed, and those to the pass that read them.
  void mark_overwritten(Index writer) {
    const std::vector<Id>& storages = entries_[writer].written_storages;
    if (storages.empty() || history_.backward == none) return;
    std::vector<Index> hit;
    for (Index index = writer + 1; index < history_.backward; ++index) {
      const Entry& entry = entries_[index];
      if (entry.vertex.kind == Kind::saved && entry.vertex.saved[0].changed &&
          std::ranges::count(storages, entry.vertex.saved[0].storage) > 0 &&
          entry.operands[0].from <= writer) {
        hit.push_back(index);
      }
    }
    const auto saver_unmarked = [&](Index index) { return !marked(entries_[index].operands[0].from); };
    if (!std::ranges::all_of(hit, saver_unmarked)) std::erase_if(hit, saver_unmarked);
    hit.resize(std::min(hit.size(), most_saved));
    for (const Index index : hit) {
      mark(entries_[index].operands[0].from, Role::related, "");
      mark(index, Role::related, "");
      entries_[index].operands.push_back({writer, EdgeKind::write});
      entries_[history_.backward].operands.push_back({index, EdgeKind::saved});
    }
  }

  void mark_parameters() {
    const std::unordered_set<std::string_view> names(finding_.parameters.begin(), finding_.parameters.end());
    for (Index index = 0; index < entries_.size() && !names.empty(); ++index) {
      const Vertex& vertex = entries_[index].vertex;
      if (vertex.kind == Kind::parameter && names.contains(tables_.name(vertex.tensor)))
        mark(index, Role::affected, "");
    }
  }

  History& history_;
  std::vector<Entry>& entries_;
  const trace::Tables& tables_;
  const Finding& finding_;
  std::size_t position_;
  std::vector<Index> named_;  // the entries of the finding's moments and nodes
};

}  // namespace

void mark_finding(History& history, const trace::Tables& tables, const Finding& finding, std::size_t position,
                  bool must_show) {
  Marker(history, tables, finding, position).mark_all(must_show);
}

}  // namespace gradsan::graph
