// A pass as nested boxes with links between them. DOT shows it as it is folded; the HTML page gets all of it.
#pragma once

#include <string>
#include <vector>

#include "analyzers/graph/vertex.hpp"

namespace gradsan::viz {

using graph::Index;
using graph::none;

// A line of a box, with one text at each side.
struct Row {
  enum class Style : std::uint8_t { plain, quiet, code, alert };
  Style style = Style::plain;
  std::string left;
  std::string right;
};

// The words in a box.
struct Card {
  std::string_view look;  // the kind of vertex, `module`, or `ops` for any other group
  std::string band;       // above the title: the finding that it is guilty of
  std::string_view severity;
  std::string title;
  std::string aside;    // beside the title
  std::string heading;  // of a group while it is open
  std::string tooltip;
  std::vector<Row> rows;
  std::vector<std::size_t> findings;  // those that mark it
  bool related = false;
  bool focused = false;
  bool no_gradient = false;
};

struct Item {
  enum class Type : std::uint8_t {
    vertex,
    module,  // one call of a module, or the ops of another pass
    repeat,  // its children are instances
    instance,
    span,  // a stretch of a group that is too long to draw
  };
  Type type = Type::vertex;
  Index parent = none;
  std::vector<Index> children;
  graph::Vertex vertex;  // of a group, only `scope` is set
  graph::Id module = 0;  // that a group is a call of

  // Its stretch of `Scene::sequence`. Parameters and inputs have none: they stand beside their users.
  Index first = 0;
  std::size_t length = 0;
  std::uint64_t signature = 0;  // equal for items that draw alike

  bool pinned = false;  // is or holds something that must be seen
  bool focused = false;
  bool open = false;
  Index shown = 0;      // of a repeat: the position of the instance that stands for all
  bool layers = false;  // of a repeat: each instance has modules of its own
  Card card;

  bool is_group() const { return type != Type::vertex; }
};

struct Link {
  Index from = 0;
  Index to = 0;
  graph::EdgeKind kind = graph::EdgeKind::gradient;
  std::vector<std::size_t> findings;
  bool loops = false;  // leads to the next instance of a repeat that is drawn once
};

struct Scene {
  static constexpr Index root = 0;
  std::vector<Item> items;
  std::vector<Index> sequence;  // the vertices that compute, in the order of the run
  std::vector<Link> links;      // between vertices

  std::string title;
  graph::Id pass = 0;

  Index add(Item::Type type, Index parent) {
    items.push_back({.type = type, .parent = parent});
    if (parent != none) items[parent].children.push_back(items.size() - 1);
    return items.size() - 1;
  }

  // `top` and all inside it, each group before its children.
  std::vector<Index> below(Index top) const;
};

std::string_view name_of(graph::Kind kind);
std::string_view name_of(graph::EdgeKind kind);

// The children that are drawn while a group is open.
std::vector<Index> drawn_children(const Scene& scene, Index group);

// The links between the boxes that the folding leaves.
std::vector<Link> drawn_links(const Scene& scene);

}  // namespace gradsan::viz
