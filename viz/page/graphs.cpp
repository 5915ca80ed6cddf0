// The scenes of the page, in the form that model.js reads.
#include <fmt/core.h>

#include <array>
#include <unordered_map>

#include "viz/drawing/steps.hpp"
#include "viz/json_document.hpp"
#include "viz/page/parts.hpp"
#include "viz/wording.hpp"

namespace gradsan::viz {
namespace {

constexpr std::size_t most_scenes = 8;  // each takes one reading of its trace
constexpr std::size_t most_items = 250'000;

std::string compact(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string numbers(std::span<const std::size_t> values) {
  std::string out;
  for (const std::size_t value : values) out += fmt::format("{}{}", out.empty() ? "" : ",", value);
  return "[" + out + "]";
}

std::string card_json(const Card& card) {
  constexpr std::array styles{"plain", "quiet", "code", "alert"};
  Json object;
  object["look"] = card.look;
  object["band"] = card.band;
  object["severity"] = card.severity;
  object["title"] = card.title;
  object["aside"] = card.aside;
  object["heading"] = card.heading;
  object["tooltip"] = card.tooltip;
  object["findings"] = card.findings;
  object["related"] = card.related;
  object["no_gradient"] = card.no_gradient;
  object["rows"] = Json::array();
  for (const Row& row : card.rows) {
    object["rows"].push_back(
        Json::array({styles.at(static_cast<std::size_t>(row.style)), row.left, row.right}));
  }
  return compact(object);
}

// Equal cards, such as those of a thousand time steps, are written once.
std::string scene_json(const Scene& scene) {
  constexpr std::array types{"vertex", "module", "repeat", "instance", "span"};
  std::unordered_map<std::string, std::size_t> card_numbers;
  std::vector<std::string> cards;
  std::vector<std::string> items;
  for (const Item& item : scene.items) {
    const auto [card, added] = card_numbers.try_emplace(card_json(item.card), cards.size());
    if (added) cards.push_back(card->first);
    items.push_back(fmt::format(R"(["{}",{},{},{},{:d},{},{:d},{:d},{}])",
                                types.at(static_cast<std::size_t>(item.type)), card->second, item.first,
                                item.length, item.open, item.shown, item.layers, item.vertex.reached,
                                numbers(item.children)));
  }
  std::vector<std::string> links;
  links.reserve(scene.links.size());
  for (const Link& link : scene.links) {
    links.push_back(
        fmt::format(R"([{},{},"{}",{}])", link.from, link.to, name_of(link.kind), numbers(link.findings)));
  }
  return fmt::format(R"({{"title":{},"cards":[{}],"items":[{}],"sequence":{},"links":[{}]}})",
                     compact(scene.title), join(cards, ","), join(items, ","), numbers(scene.sequence),
                     join(links, ","));
}

class Gallery {
 public:
  Gallery(const Report& report, const RenderOptions& options)
      : report_(report), options_(options), scene_of_(report.findings.size(), "null") {}

  std::string write() {
    for (std::size_t position = 0; position < report_.findings.size() && tried_ < most_scenes; ++position) {
      if (scene_of_[position] == "null")
        add({.trace = report_.findings[position].trace, .finding = position, .notes = true});
    }
    if (tried_ == 0) add({});
    return fmt::format(R"({{"problem":{},"findings":[{}],"scenes":[{}]}})", compact(problem_),
                       join(scene_of_, ","), join(scenes_, ","));
  }

 private:
  // A report is worth having without its graph.
  void add(const SceneRequest& request) {
    ++tried_;
    if (request.trace >= options_.traces.size()) return;
    try {
      keep(make_scene(options_.traces[request.trace], report_, request));
    } catch (const std::runtime_error& error) {
      problem_ = fmt::format("There is no graph: {}.", error.what());
    }
  }

  void keep(const Scene& scene) {
    if (scene.items.size() == 1) throw GraphError("no op was recorded");
    if (scene.items.size() > most_items)
      throw GraphError("the pass is too large for a page; `gradsan graph` draws it folded");
    for (const Item& item : scene.items) {
      for (const graph::Mark& mark : item.vertex.marks) {
        if (scene_of_[mark.finding] == "null") scene_of_[mark.finding] = std::to_string(scenes_.size());
      }
    }
    scenes_.push_back(scene_json(scene));
  }

  const Report& report_;
  const RenderOptions& options_;
  std::vector<std::string> scenes_;
  std::vector<std::string> scene_of_;  // by finding, as JSON
  std::string problem_ = "There is no graph: this report was made without its trace.";
  std::size_t tried_ = 0;
};

}  // namespace

std::string graphs_json(const Report& report, const RenderOptions& options) {
  return replace_all(escape_json_controls(Gallery(report, options).write()), "<", "\\u003c");
}

}  // namespace gradsan::viz
