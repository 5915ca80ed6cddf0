// Groups the children of a call: into repeats where they recur, and into spans where they are too many.
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "viz/drawing/signature.hpp"
#include "viz/drawing/steps.hpp"

namespace gradsan::viz {
namespace {

constexpr std::size_t least_saving = 6;  // vertices that a repeat must hide to be worth its frame
constexpr std::size_t periods_tried = 24;
constexpr std::size_t most_children = 12;  // more are grouped by line
constexpr std::size_t most_parts = 20;     // and more than this even then are cut into spans
constexpr std::size_t spans_in_group = 8;

Index wrap(Scene& scene, Item::Type type, Index parent, std::span<const Index> children) {
  const Index index = scene.add(type, none);
  Item& group = scene.items[index];
  group.parent = parent;
  group.children.assign(children.begin(), children.end());
  group.first = scene.items[children[0]].first;
  for (const Index child : children) {
    scene.items[child].parent = index;
    group.length += scene.items[child].length;
    group.signature = mix(group.signature, scene.items[child].signature);
    group.pinned = group.pinned || scene.items[child].pinned;
  }
  return index;
}

struct Run {
  std::size_t period = 1;
  std::size_t count = 1;
};

// One round over the children of a group.
class RepeatFinder {
 public:
  RepeatFinder(Scene& scene, Index group)
      : scene_(scene),
        group_(group),
        children_(scene.items[group].children),
        next_alike_(children_.size(), none) {
    std::unordered_map<std::uint64_t, std::size_t> latest;
    for (std::size_t i = 0; i < children_.size(); ++i) {
      signatures_.push_back(scene.items[children_[i]].signature);
      const auto [found, added] = latest.try_emplace(signatures_[i], i);
      if (!added) next_alike_[std::exchange(found->second, i)] = i;
    }
  }

  // Whether anything was grouped.
  bool run() {
    for (std::size_t start = 0; start < children_.size();) {
      const Run run = longest_run(start);
      add_run(std::span(children_).subspan(start, run.period * run.count), run.period);
      start += run.period * run.count;
    }
    const bool changed = result_.size() < children_.size();
    scene_.items[group_].children = std::move(result_);
    return changed;
  }

 private:
  bool worth_folding(std::span<const Index> members, std::size_t period) const {
    const Item& last = scene_.items[members.back()];
    return members.size() > period &&
           last.first + last.length - scene_.items[members[period]].first >= least_saving;
  }

  Run longest_run(std::size_t start) const {
    Run best;
    std::size_t other = next_alike_[start];
    for (std::size_t tried = 0; other != none && tried < periods_tried; ++tried, other = next_alike_[other]) {
      const std::size_t period = other - start;
      if (best.count > 1 && period % best.period == 0 && period < best.period * best.count) continue;
      const auto end =
          std::mismatch(signatures_.begin() + other, signatures_.end(), signatures_.begin() + start).first;
      const std::size_t count = (end - signatures_.begin() - start) / period;
      if (count * period > best.count * best.period &&
          worth_folding(std::span(children_).subspan(start, count * period), period)) {
        best = {period, count};
      }
    }
    return best;
  }

  bool any_pinned(std::span<const Index> members) const {
    return std::ranges::any_of(members, [&](Index index) { return scene_.items[index].pinned; });
  }

  bool has_own_modules(std::span<const Index> members, std::size_t period) const {
    for (std::size_t i = 0; i < period && i + period < members.size(); ++i) {
      if (scene_.items[members[i]].module != scene_.items[members[i + period]].module) return true;
    }
    return false;
  }

  // Steps run the same code on the same parameters, so one that holds a finding can stand for all. A layer
  // that holds one is drawn apart from the others.
  void add_run(std::span<const Index> members, std::size_t period) {
    std::vector<std::size_t> pinned;
    for (std::size_t start = 0; start < members.size(); start += period) {
      if (any_pinned(members.subspan(start, period))) pinned.push_back(start);
    }
    if (pinned.size() == 1 && !has_own_modules(members, period)) {
      add_repeat(members, period, pinned[0] / period);
      return;
    }
    std::size_t done = 0;
    for (const std::size_t start : pinned) {
      add_repeat(members.subspan(done, start - done), period, 0);
      add_repeat(members.subspan(start, period), period, 0);
      done = start + period;
    }
    add_repeat(members.subspan(done), period, 0);
  }

  void add_repeat(std::span<const Index> members, std::size_t period, std::size_t shown) {
    if (members.size() <= period || !worth_folding(members, period)) {
      result_.insert(result_.end(), members.begin(), members.end());
      return;
    }
    std::vector<Index> instances;
    for (std::size_t start = 0; start < members.size(); start += period) {
      instances.push_back(wrap(scene_, Item::Type::instance, none, members.subspan(start, period)));
    }
    result_.push_back(wrap(scene_, Item::Type::repeat, group_, instances));
    scene_.items.back().shown = shown;
    scene_.items.back().layers = has_own_modules(members, period);
  }

  Scene& scene_;
  Index group_;
  std::vector<Index> children_;
  std::vector<std::uint64_t> signatures_;
  std::vector<std::size_t> next_alike_;
  std::vector<Index> result_;
};

// Replaces each stretch of children for which `together` holds between neighbours by a span.
template <class Together>
void wrap_stretches(Scene& scene, Index group, Together together) {
  const std::vector<Index> children = scene.items[group].children;
  std::vector<Index> result;
  for (std::size_t start = 0, end = 1; start < children.size(); start = end++) {
    while (end < children.size() && together(children[end - 1], children[end], end - start)) ++end;
    if (end - start == children.size()) return;
    const std::span<const Index> stretch = std::span(children).subspan(start, end - start);
    result.push_back(stretch.size() == 1 ? stretch[0] : wrap(scene, Item::Type::span, group, stretch));
  }
  scene.items[group].children = std::move(result);
}

}  // namespace

// New groups are appended to the items, so these loops reach them too.
void group_repeats(Scene& scene) {
  for (Index index = 0; index < scene.items.size(); ++index) {
    if (scene.items[index].type == Item::Type::repeat) continue;
    while (scene.items[index].children.size() > 1 && RepeatFinder(scene, index).run()) {
    }
  }
}

void group_spans(Scene& scene, const trace::Tables& tables) {
  const auto line_of = [&](Index index) {
    const trace::Site& site = tables.sites[scene.items[index].vertex.site];
    return std::pair(site.file, site.line);
  };
  const auto plain = [&](Index index) {
    return !scene.items[index].is_group() && !scene.items[index].pinned &&
           scene.items[index].vertex.kind != graph::Kind::backward;
  };
  for (Index index = 0; index < scene.items.size(); ++index) {
    if (scene.items[index].type == Item::Type::repeat || scene.items[index].children.size() <= most_children)
      continue;
    wrap_stretches(scene, index, [&](Index a, Index b, std::size_t /*length*/) {
      return plain(a) && plain(b) && line_of(a) == line_of(b);
    });
    const std::size_t count = scene.items[index].children.size();
    if (count <= most_parts) continue;
    const std::size_t each = (count + spans_in_group - 1) / spans_in_group;
    wrap_stretches(scene, index, [&](Index /*a*/, Index b, std::size_t length) {
      return length < each && scene.items[b].vertex.kind != graph::Kind::backward;
    });
  }
}

}  // namespace gradsan::viz
