#include "viz/escape.hpp"
#include "viz/formats.hpp"

namespace gradsan::viz {

std::string render_html(const Report& report, const RenderOptions& options) {
  return "<!doctype html>\n<meta charset=\"utf-8\">\n<pre>" + escape_xml(render_text(report, options)) +
         "</pre>\n";
}

}  // namespace gradsan::viz
