// Finds where the gradient gets to, and the edges that tell each finding's story.
#include <algorithm>
#include <boost/graph/breadth_first_search.hpp>
#include <boost/graph/reverse_graph.hpp>
#include <boost/range/iterator_range.hpp>
#include <map>

#include "analyzers/graph/pass_graph.hpp"

namespace gradsan::graph {
namespace {

struct Story {
  Index guilty = none;
  std::vector<Index> related;
  std::vector<Index> affected;
};

// For each vertex, the one before it on a shortest path from `start`, or `none`.
template <class AnyGraph>
std::vector<Index> shortest_paths(const AnyGraph& graph, Index start) {
  std::vector<Index> previous(boost::num_vertices(graph), none);
  std::vector<boost::default_color_type> colors(previous.size());
  boost::breadth_first_search(graph, start,
                              boost::visitor(boost::make_bfs_visitor(boost::record_predecessors(
                                                 previous.data(), boost::on_tree_edge())))
                                  .color_map(colors.data()));
  return previous;
}

void mark_reached(Graph& graph) {
  const bool has_pass = std::ranges::any_of(boost::make_iterator_range(boost::vertices(graph)),
                                            [&](Index index) { return graph[index].kind == Kind::backward; });
  for (Index index = boost::num_vertices(graph); index-- > 0;) {
    // Without a pass there is nothing to tell apart.
    if (!has_pass || graph[index].kind == Kind::backward) graph[index].reached = true;
    if (!graph[index].reached) continue;
    for (const auto edge : boost::make_iterator_range(boost::in_edges(index, graph))) {
      if (graph[edge].carries_gradient) graph[boost::source(edge, graph)].reached = true;
    }
  }
}

class PathFinder {
 public:
  PathFinder(Graph& graph, std::size_t finding, Index guilty)
      : graph_(graph),
        finding_(finding),
        guilty_(guilty),
        forward_(shortest_paths(graph, guilty)),
        backward_(shortest_paths(boost::make_reverse_graph(graph), guilty)) {}

  bool connected(Index other) const { return (other > guilty_ ? forward_ : backward_)[other] != none; }

  void highlight(Index other) {
    const std::vector<Index>& previous = other > guilty_ ? forward_ : backward_;
    for (; previous[other] != none; other = previous[other]) {
      const auto [from, to] = std::minmax(other, previous[other]);
      for (const auto edge : boost::make_iterator_range(boost::in_edges(to, graph_))) {
        std::vector<std::size_t>& findings = graph_[edge].findings;
        if (boost::source(edge, graph_) == from && (findings.empty() || findings.back() != finding_))
          findings.push_back(finding_);
      }
    }
  }

  void link(Index other) {
    boost::add_edge(std::min(other, guilty_), std::max(other, guilty_),
                    Edge{EdgeKind::related, false, {finding_}}, graph_);
  }

 private:
  Graph& graph_;
  std::size_t finding_;
  Index guilty_;
  std::vector<Index> forward_;
  std::vector<Index> backward_;
};

bool on_path(const Graph& graph, Index index, std::size_t finding) {
  const auto has = [&](const auto& edges) {
    return std::any_of(edges.first, edges.second,
                       [&](auto edge) { return std::ranges::count(graph[edge].findings, finding) > 0; });
  };
  return has(boost::in_edges(index, graph)) || has(boost::out_edges(index, graph));
}

// No edge follows a value through Python. The first tensor that is made from nothing after the cut stands for
// its way back.
void bridge_cut(Graph& graph, std::size_t finding, const Story& story, Index backward) {
  if (graph[story.guilty].kind != Kind::cut || backward == none || backward < story.guilty) return;
  if (std::ranges::any_of(story.related,
                          [&](Index index) { return index > story.guilty && index < backward; }))
    return;
  if (shortest_paths(graph, story.guilty)[backward] != none) return;
  for (Index index = story.guilty + 1; index < backward; ++index) {
    if (!graph[index].data) continue;
    graph[index].marks.push_back({finding, Mark::Role::related, ""});
    graph[index].detail = "made after the cut";
    boost::add_edge(story.guilty, index, Edge{EdgeKind::related, false, {}}, graph);
    return;
  }
}

void tell(Graph& graph, std::size_t finding, const Story& story, Index backward) {
  bridge_cut(graph, finding, story, backward);
  PathFinder paths(graph, finding, story.guilty);
  for (const Index index : story.related) {
    paths.highlight(index);
    if (graph[index].kind == Kind::saved)
      PathFinder(graph, finding, index).highlight(boost::source(*boost::in_edges(index, graph).first, graph));
  }
  for (const Index index : story.related) {
    if (!on_path(graph, index, finding)) paths.link(index);
  }
  if (backward != none) paths.highlight(backward);
  const auto nearest = std::find_if(story.affected.rbegin(), story.affected.rend(),
                                    [&](Index index) { return paths.connected(index); });
  if (nearest != story.affected.rend()) paths.highlight(*nearest);
  for (const Index index : story.affected) {
    if (boost::out_degree(index, graph) == 0 && index < story.guilty) paths.link(index);
  }
}

}  // namespace

void trace_paths(Graph& graph) {
  mark_reached(graph);
  std::map<std::size_t, Story> stories;
  Index backward = none;
  for (Index index = 0; index < boost::num_vertices(graph); ++index) {
    if (graph[index].kind == Kind::backward) backward = index;
    for (const Mark& mark : graph[index].marks) {
      Story& story = stories[mark.finding];
      if (mark.role == Mark::Role::guilty) story.guilty = index;
      if (mark.role == Mark::Role::related) story.related.push_back(index);
      if (mark.role == Mark::Role::affected) story.affected.push_back(index);
    }
  }
  for (const auto& [finding, story] : stories) tell(graph, finding, story, backward);
}

}  // namespace gradsan::graph
