// Colours for a terminal. All text goes through `escape_terminal` on its way.
#pragma once

#include <string>
#include <string_view>

#include "analyzers/report.hpp"
#include "viz/escape.hpp"

namespace gradsan::viz {

// The parameters of an ANSI "select graphic rendition" sequence.
using Ink = std::string_view;

namespace ink {
inline constexpr Ink plain;
inline constexpr Ink bold = "1";
inline constexpr Ink dim = "2";
inline constexpr Ink red = "1;31";
inline constexpr Ink green = "1;32";
inline constexpr Ink yellow = "1;33";
inline constexpr Ink blue = "1;34";
inline constexpr Ink cyan = "1;36";

inline Ink of(Severity severity) {
  if (severity == Severity::error) return red;
  return severity == Severity::warning ? yellow : cyan;
}
}  // namespace ink

struct Painter {
  bool color = false;

  std::string operator()(std::string_view text, Ink ink = ink::plain) const {
    if (!color || ink.empty() || text.empty()) return escape_terminal(text);
    return "\x1b[" + std::string(ink) + "m" + escape_terminal(text) + "\x1b[0m";
  }

  // Keeps the text's line breaks, and starts each further line with `indent` blanks.
  std::string lines(std::string_view text, std::size_t indent) const {
    std::string out;
    for (std::size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
      out += (*this)(text.substr(0, end)) + "\n";
      text.remove_prefix(end + 1);
      if (!text.starts_with('\n')) out.append(indent, ' ');
    }
    return out + (*this)(text);
  }
};

}  // namespace gradsan::viz
