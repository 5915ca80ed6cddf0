// Fills the page's template.
#include <map>

#include "viz/escape.hpp"
#include "viz/formats.hpp"
#include "viz/page/parts.hpp"
#include "viz/wording.hpp"

namespace gradsan::viz {

std::string render_html(const Report& report, const RenderOptions& options) {
  const std::map<std::string_view, std::string> parts{
      {"title", escape_xml("gradsan: " + tally(report) +
                           (report.program.command.empty() ? "" : " in " + report.program.command))},
      {"style", std::string(page_style)},
      {"header", header_html(report)},
      {"report", report_html(report, options)},
      {"graphs", graphs_json(report, options)},
      {"script", std::string(page_script)},
  };
  // One pass, so that braces in users' text are never taken for a slot.
  std::string page;
  std::string_view rest = page_template;
  for (std::size_t open = rest.find("{{"); open != std::string_view::npos; open = rest.find("{{")) {
    const std::size_t close = rest.find("}}", open);
    page.append(rest.substr(0, open)).append(parts.at(rest.substr(open + 2, close - open - 2)));
    rest.remove_prefix(close + 2);
  }
  return page.append(rest);
}

}  // namespace gradsan::viz
