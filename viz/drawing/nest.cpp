// Builds the tree of module calls, and finds what `--focus` names in it.
#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "analyzers/graph/marks.hpp"
#include "viz/drawing/signature.hpp"
#include "viz/drawing/steps.hpp"
#include "viz/escape.hpp"
#include "viz/wording.hpp"

namespace gradsan::viz {
namespace {

using graph::Kind;

// `layers.0` and `layers.1`, or `fc1` and `fc2`, may be repeats of each other; `query` and `key` are not.
std::string stem_of(std::string_view name) {
  std::string stem(name.substr(name.rfind('.') + 1));
  std::erase_if(stem, [](char c) { return c >= '0' && c <= '9'; });
  return stem;
}

// These are never called, and a frame around their members would add nothing to the members' names.
bool is_container(const graph::Scope& scope) {
  return scope.type == "ModuleList" || scope.type == "ModuleDict";
}

void add_calls(Scene& scene, const Sketch& sketch, std::string_view focus) {
  std::vector<bool> has_operands(scene.items.size());
  for (const Link& link : scene.links) has_operands[link.to] = true;
  std::vector<Index> calls{Scene::root};
  std::vector<Index> path;
  for (Index index = 1; index < has_operands.size(); ++index) {
    const Kind kind = scene.items[index].vertex.kind;
    if ((kind == Kind::input || kind == Kind::parameter) && !has_operands[index]) continue;
    path.clear();
    for (Index scope = scene.items[index].vertex.scope; scope != 0; scope = sketch.scopes[scope].parent) {
      if (!is_container(sketch.scopes[scope]) || (!focus.empty() && sketch.scopes[scope].name == focus))
        path.push_back(scope);
    }
    std::size_t depth = 1;
    for (const Index scope : std::views::reverse(path)) {
      if (depth == calls.size() || scene.items[calls[depth]].vertex.scope != scope) {
        calls.resize(depth);
        calls.push_back(scene.add(Item::Type::module, calls.back()));
        scene.items.back().vertex.scope = scope;
        scene.items.back().module = sketch.scopes[scope].module;
        scene.items.back().first = scene.sequence.size();
      }
      ++depth;
    }
    calls.resize(depth);
    scene.items[calls.back()].children.push_back(index);
    scene.items[index].parent = calls.back();
    scene.items[index].first = scene.sequence.size();
    scene.items[index].length = 1;
    scene.sequence.push_back(index);
  }
}

// Shapes of parameters count, so that layers of other widths are no repeats. Those of results do not, since
// they may grow with each step.
void sign_vertices(Scene& scene, const trace::Tables& tables) {
  for (const Index index : scene.sequence) {
    const graph::Vertex& vertex = scene.items[index].vertex;
    scene.items[index].signature = mix(mix(0, vertex.name), tables.sites[vertex.site].line);
  }
  for (const Link& link : scene.links) {
    const graph::Vertex& source = scene.items[link.from].vertex;
    if (source.kind != Kind::parameter || source.layouts.empty()) continue;
    std::uint64_t& signature = scene.items[link.to].signature;
    for (const std::int64_t size : tables.layouts[source.layouts[0]].sizes) signature = mix(signature, size);
  }
}

void sum_up_calls(Scene& scene, const Sketch& sketch) {
  const std::vector<Index> order = scene.below(Scene::root);
  for (const Index index : std::views::reverse(order)) {
    Item& call = scene.items[index];
    if (!call.is_group()) continue;
    const graph::Scope& scope = sketch.scopes[call.vertex.scope];
    call.signature = mix(mix(0, scope.type), scope.module != 0 ? stem_of(scope.name) : scope.name);
    for (const Index child : call.children) {
      call.signature = mix(call.signature, scene.items[child].signature);
      call.length += scene.items[child].length;
      call.pinned = call.pinned || scene.items[child].pinned;
    }
  }
}

void pin(Scene& scene, Index index) {
  for (; index != none; index = scene.items[index].parent) scene.items[index].pinned = true;
}

// The names that share the longest start with `name`, or else hold it, as a hint.
std::string similar_names(const std::set<std::string>& names, std::string_view name) {
  std::vector<std::string> best;
  std::size_t best_score = 0;
  for (const std::string& other : names) {
    const std::size_t shared = std::ranges::mismatch(name, other).in1 - name.begin();
    const std::size_t score = other.find(name) != std::string::npos ? name.size() : shared;
    if (score > best_score) best.clear();
    best_score = std::max(best_score, score);
    if (score == best_score) best.push_back("`" + other + "`");
  }
  std::ranges::stable_sort(best, {}, &std::string::size);
  return list_some(best, 5);
}

}  // namespace

Scene nest(Sketch& sketch, const trace::Tables& tables, std::string_view focus) {
  Scene scene;
  scene.items.reserve(sketch.vertices.size() * 2 + 1);
  scene.add(Item::Type::span, none);
  for (graph::Vertex& vertex : sketch.vertices) {
    Item& item = scene.items[scene.add(Item::Type::vertex, none)];
    item.pinned = graph::pinned(vertex);
    item.vertex = std::move(vertex);
  }
  scene.links = std::move(sketch.links);
  for (Link& link : scene.links) {
    ++link.from;
    ++link.to;
  }
  add_calls(scene, sketch, focus);
  sign_vertices(scene, tables);
  sum_up_calls(scene, sketch);
  return scene;
}

void focus_on(Scene& scene, std::span<const graph::Scope> scopes, std::string_view name) {
  std::set<std::string> names;
  Index by_type = none;
  for (Index index = 1; index < scene.items.size(); ++index) {
    Item& item = scene.items[index];
    if (!item.is_group() && item.vertex.kind != Kind::parameter) continue;
    const std::string& own = item.is_group() ? scopes[item.vertex.scope].name : item.vertex.name;
    if (!own.empty()) names.insert(own);
    if (by_type == none && item.is_group() && scopes[item.vertex.scope].type == name) by_type = index;
    if (own != name) continue;
    item.focused = true;
    pin(scene, index);
    const auto use = std::ranges::find(scene.links, index, &Link::from);
    if (use != scene.links.end()) pin(scene, use->to);
    return;
  }
  if (by_type == none) {
    throw GraphError(
        escape_terminal(fmt::format("--focus: this pass has no finding, module or parameter called `{}`{}",
                                    name, names.empty() ? "" : "; it has " + similar_names(names, name))));
  }
  scene.items[by_type].focused = true;
  pin(scene, by_type);
}

}  // namespace gradsan::viz
