// Parameters and inputs compute nothing, so they are drawn where they are used.
#include <algorithm>
#include <map>
#include <tuple>

#include "viz/drawing/steps.hpp"

namespace gradsan::viz {
namespace {

using graph::Kind;

constexpr std::size_t most_outside = 6;  // inputs that are drawn outside the model
constexpr std::size_t most_beside = 8;   // sources of a group that get a box each

class Placer {
 public:
  explicit Placer(Scene& scene)
      : scene_(scene),
        items_(scene.items),
        has_computed_operand_(items_.size()),
        has_modules_(items_.size()) {
    for (Index index = 1; index < items_.size(); ++index) {
      if (items_[index].parent == none) uses_[index];
      if (items_[index].type != Item::Type::module) continue;
      for (Index outer = items_[index].parent; outer != none; outer = items_[outer].parent)
        has_modules_[outer] = true;
    }
    for (std::size_t position = 0; position < scene.links.size(); ++position) {
      const Link& link = scene.links[position];
      if (items_[link.from].parent == none) {
        uses_[link.from].push_back(position);
      } else {
        has_computed_operand_[link.to] = true;
      }
    }
  }

  // A loop that reads `x[t]` has one input and not a thousand.
  void merge_inputs() {
    std::map<std::tuple<graph::Id, std::vector<graph::Id>, std::uint64_t>, std::vector<Index>> alike;
    for (const auto& [index, uses] : uses_) {
      const graph::Vertex& vertex = items_[index].vertex;
      if (vertex.kind != Kind::input || uses.empty() || items_[index].pinned) continue;
      alike[{vertex.site, vertex.layouts, items_[scene_.links[uses[0]].to].signature}].push_back(index);
    }
    for (const auto& [key, inputs] : alike) {
      if (inputs.size() <= 2) continue;
      for (const Index input : std::span(inputs).subspan(1)) {
        for (const std::size_t use : uses_[input]) {
          scene_.links[use].from = inputs[0];
          uses_[inputs[0]].push_back(use);
        }
        uses_.erase(input);
      }
    }
  }

  void place_all() {
    std::size_t outside = 0;
    for (const auto& [index, uses] : uses_) {
      const Item& item = items_[index];
      if (uses.empty() || (item.vertex.data && enters_model(uses) && ++outside <= most_outside)) {
        attach(index, Scene::root);
      } else if (item.vertex.data) {
        attach(index, outside_small_module(group_around(uses)));
      } else if (item.vertex.kind == Kind::parameter && !item.pinned && !item.vertex.name.empty()) {
        place_in_each_call(index, uses);
      } else {
        attach(index, group_around(uses));
      }
    }
  }

  void bundle() {
    for (Index group = 0, end = items_.size(); group < end; ++group) {
      const auto loose = [&](Index index) { return items_[index].length == 0 && !items_[index].pinned; };
      if (static_cast<std::size_t>(std::ranges::count_if(items_[group].children, loose)) <= most_beside)
        continue;
      std::vector<Index> children = std::move(items_[group].children);
      items_[group].children.clear();
      const Index bundle = scene_.add(Item::Type::span, group);
      for (const Index child : children) attach(child, loose(child) ? bundle : group);
    }
  }

 private:
  void attach(Index index, Index group) {
    items_[index].parent = group;
    items_[group].children.push_back(index);
    for (; group != none && items_[index].pinned; group = items_[group].parent) items_[group].pinned = true;
  }

  // Whether the model starts with this input, as opposed to a mask or a target that joins it on the way.
  bool enters_model(const std::vector<std::size_t>& uses) const {
    return !has_computed_operand_[scene_.links[uses[0]].to];
  }

  // A module without others inside is seldom opened, and would hide its input.
  Index outside_small_module(Index group) const {
    for (Index outer = group; outer != Scene::root; outer = items_[outer].parent) {
      if (items_[outer].type != Item::Type::module) continue;
      return has_modules_[outer] ? group : items_[outer].parent;
    }
    return group;
  }

  // The innermost group that holds all the users.
  Index group_around(const std::vector<std::size_t>& uses) const {
    Index group = items_[scene_.links[uses[0]].to].parent;
    for (const std::size_t use : uses) {
      const Index position = items_[scene_.links[use].to].first;
      while (position < items_[group].first || position >= items_[group].first + items_[group].length)
        group = items_[group].parent;
    }
    return items_[group].type == Item::Type::repeat ? items_[group].parent : group;
  }

  // A module shows its parameters each time it is called, which saves long edges across the picture. One that
  // a finding's path leads to stays in one piece.
  void place_in_each_call(Index parameter, const std::vector<std::size_t>& uses) {
    const bool written =
        std::ranges::any_of(uses, [&](std::size_t use) { return on_story(scene_.links[use]); });
    std::map<Index, std::vector<std::size_t>> by_call;
    for (const std::size_t use : uses) {
      Index call = scene_.links[use].to;
      while (call != Scene::root && items_[call].type != Item::Type::module) call = items_[call].parent;
      by_call[written ? Scene::root : call].push_back(use);
    }
    for (const auto& [call, own_uses] : by_call) {
      Index copy = parameter;
      if (call != by_call.begin()->first) {
        copy = scene_.add(Item::Type::vertex, none);
        items_[copy].vertex = items_[parameter].vertex;
      }
      for (const std::size_t use : own_uses) scene_.links[use].from = copy;
      attach(copy, group_around(own_uses));
    }
  }

  bool on_story(const Link& link) const {
    return link.kind == graph::EdgeKind::write && items_[link.to].pinned;
  }

  Scene& scene_;
  std::vector<Item>& items_;
  std::vector<bool> has_computed_operand_;
  std::vector<bool> has_modules_;
  std::map<Index, std::vector<std::size_t>> uses_;  // by source: positions of its links
};

}  // namespace

void place_sources(Scene& scene, bool fold) {
  Placer placer(scene);
  if (fold) placer.merge_inputs();
  placer.place_all();
  if (fold) placer.bundle();
}

}  // namespace gradsan::viz
