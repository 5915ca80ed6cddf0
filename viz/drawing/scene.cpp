#include "viz/drawing/scene.hpp"

#include <algorithm>
#include <array>
#include <map>

namespace gradsan::viz {
namespace {

// Where a vertex is drawn: the box, and the vertex that stands for it in the instances that are shown.
struct Place {
  Index box = none;
  Index vertex = none;
  bool other_layer = false;  // it lies in a layer that is not shown
};

Place place_of(const Scene& scene, Index vertex) {
  for (bool other_layer = false;;) {
    Index box = vertex;
    Index hidden = none;  // the outermost instance around it that is not shown
    for (Index inner = vertex; inner != Scene::root; inner = scene.items[inner].parent) {
      const Item& outer = scene.items[scene.items[inner].parent];
      if (!outer.open) {
        box = scene.items[inner].parent;
        hidden = none;
      } else if (outer.type == Item::Type::repeat && outer.children[outer.shown] != inner) {
        hidden = inner;
      }
    }
    if (hidden == none) return {box, vertex, other_layer};
    if (scene.items[vertex].length == 0) return {};
    const Item& repeat = scene.items[scene.items[hidden].parent];
    other_layer = other_layer || repeat.layers;
    const Index offset = scene.items[vertex].first - scene.items[hidden].first;
    vertex = scene.sequence[scene.items[repeat.children[repeat.shown]].first + offset];
  }
}

// Of several links between two boxes, the one that says most is drawn.
int importance(graph::EdgeKind kind) {
  using enum graph::EdgeKind;
  constexpr std::array order{related, constant, alias, gradient, saved, write, cut};
  return static_cast<int>(std::ranges::find(order, kind) - order.begin());
}

// A view or a write inside a closed group is that group's own business.
graph::EdgeKind kind_into(const Item& box, const Link& link, const Item& source) {
  using enum graph::EdgeKind;
  if (!box.is_group() || (link.kind != alias && link.kind != write)) return link.kind;
  return source.vertex.reached ? gradient : constant;
}

void merge(Link& into, const Link& link) {
  if (importance(link.kind) > importance(into.kind)) into.kind = link.kind;
  for (const std::size_t finding : link.findings) {
    if (std::ranges::count(into.findings, finding) == 0) into.findings.push_back(finding);
  }
}

}  // namespace

std::vector<Index> Scene::below(Index top) const {
  std::vector<Index> found;
  for (std::vector<Index> stack{top}; !stack.empty();) {
    found.push_back(stack.back());
    stack.pop_back();
    stack.insert(stack.end(), items[found.back()].children.rbegin(), items[found.back()].children.rend());
  }
  return found;
}

std::string_view name_of(graph::Kind kind) {
  constexpr std::array names{"input", "parameter", "op",    "view",     "function",
                             "cut",   "write",     "saved", "backward", "event"};
  return names.at(static_cast<std::size_t>(kind));
}

std::string_view name_of(graph::EdgeKind kind) {
  constexpr std::array names{"gradient", "constant", "alias", "write", "cut", "saved", "related"};
  return names.at(static_cast<std::size_t>(kind));
}

std::vector<Index> drawn_children(const Scene& scene, Index group) {
  const Item& item = scene.items[group];
  return item.type == Item::Type::repeat ? std::vector{item.children[item.shown]} : item.children;
}

std::vector<Link> drawn_links(const Scene& scene) {
  std::vector<Link> links;
  std::map<std::pair<Index, Index>, std::size_t> positions;
  for (const Link& link : scene.links) {
    const Place from = place_of(scene, link.from);
    const Place to = place_of(scene, link.to);
    if (from.box == none || to.box == none) continue;
    const Item& source = scene.items[from.vertex];
    const bool loops = source.length != 0 && scene.items[to.vertex].length != 0 &&
                       source.first >= scene.items[to.vertex].first;
    // That one layer feeds the next goes without saying.
    if (loops ? to.other_layer : from.box == to.box) continue;
    const Link drawn{from.box, to.box, kind_into(scene.items[to.box], link, source), link.findings, loops};
    // One loop from a box is enough to say that the next instance follows.
    const auto [found, added] = positions.try_emplace({from.box, loops ? none : to.box}, links.size());
    if (added) links.push_back(drawn);
    merge(links[found->second], drawn);
  }
  return links;
}

}  // namespace gradsan::viz
