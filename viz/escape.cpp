#include "viz/escape.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>

namespace gradsan::viz {
namespace {

struct Character {
  std::uint32_t code = 0;
  std::string_view bytes;  // valid UTF-8
  std::size_t length = 0;  // bytes taken from the input
};

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80; }

Character first_character(std::string_view text) {
  constexpr Character replacement{0xFFFD, "\xEF\xBF\xBD", 1};
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return {lead, text.substr(0, 1), 1};
  const std::size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC2 || lead > 0xF4 || text.size() < length) return replacement;
  std::uint32_t code = lead & (0x7FU >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if (!is_continuation(byte)) return replacement;
    code = (code << 6U) | (static_cast<unsigned char>(byte) & 0x3FU);
  }
  constexpr std::array<std::uint32_t, 5> smallest{0, 0, 0x80, 0x800, 0x10000};
  if (code < smallest[length] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) return replacement;
  return {code, text.substr(0, length), length};
}

template <class Visit>
void for_each_character(std::string_view text, Visit visit) {
  while (!text.empty()) {
    const Character character = first_character(text);
    visit(character);
    text.remove_prefix(character.length);
  }
}

struct Range {
  std::uint32_t first;
  std::uint32_t last;
};

bool among(std::uint32_t code, std::initializer_list<Range> ranges) {
  return std::ranges::any_of(ranges,
                             [code](Range range) { return code >= range.first && code <= range.last; });
}

// Includes the characters that reorder a line, which can make source look like other source.
bool is_control(std::uint32_t code) {
  return among(code, {{0, 0x1F}, {0x7F, 0x9F}, {0x2028, 0x202E}, {0x2066, 0x2069}, {0xFFFE, 0xFFFF}});
}

std::size_t width_of(std::uint32_t code) {
  if (code < 0x300) return 1;
  if (among(code, {{0x300, 0x36F},
                   {0x591, 0x5BD},
                   {0x64B, 0x65F},
                   {0x1AB0, 0x1AFF},
                   {0x1DC0, 0x1DFF},
                   {0x200B, 0x200F},
                   {0x20D0, 0x20FF},
                   {0x3099, 0x309A},
                   {0xFE00, 0xFE0F},
                   {0xFEFF, 0xFEFF}})) {
    return 0;
  }
  const bool wide = among(code, {{0x1100, 0x115F},
                                 {0x2E80, 0xA4CF},
                                 {0xAC00, 0xD7A3},
                                 {0xF900, 0xFAFF},
                                 {0xFE30, 0xFE6F},
                                 {0xFF00, 0xFF60},
                                 {0xFFE0, 0xFFE6},
                                 {0x1F300, 0x1FAFF},
                                 {0x20000, 0x3FFFD}});
  return wide ? 2 : 1;
}

void append_visible(std::string& out, const Character& character) {
  if (!is_control(character.code)) {
    out += character.bytes;
  } else if (character.code == '\n') {
    out += "\\n";
  } else if (character.code == '\r') {
    out += "\\r";
  } else if (character.code <= 0xFF) {
    out += fmt::format("\\x{:02x}", character.code);
  } else {
    out += fmt::format("\\u{:04x}", character.code);
  }
}

struct Spelling {
  unsigned char character;
  std::string_view text;
};

std::string respell(std::string_view text, std::initializer_list<Spelling> spellings) {
  std::string out;
  for_each_character(text, [&](const Character& character) {
    const auto* found = std::ranges::find(spellings, character.code, &Spelling::character);
    if (found == spellings.end()) {
      append_visible(out, character);
    } else {
      out += found->text;
    }
  });
  return out;
}

}  // namespace

std::string escape_terminal(std::string_view text) { return respell(text, {{'\t', "    "}}); }

std::string escape_xml(std::string_view text) {
  return respell(text, {{'&', "&amp;"},
                        {'<', "&lt;"},
                        {'>', "&gt;"},
                        {'"', "&quot;"},
                        {'\'', "&#39;"},
                        {'\n', "&#10;"},
                        {'\r', "&#13;"},
                        {'\t', "&#9;"}});
}

std::string escape_github_message(std::string_view text) {
  return respell(text, {{'%', "%25"}, {'\n', "%0A"}, {'\r', "%0D"}, {'\t', "\t"}});
}

std::string escape_github_property(std::string_view text) {
  return respell(text,
                 {{'%', "%25"}, {'\n', "%0A"}, {'\r', "%0D"}, {'\t', "\t"}, {':', "%3A"}, {',', "%2C"}});
}

std::string escape_json_controls(std::string_view json) {
  std::string out;
  out.reserve(json.size());
  for_each_character(json, [&](const Character& character) {
    if (character.code >= 0x7F && is_control(character.code)) {
      out += fmt::format("\\u{:04x}", character.code);
    } else {
      out += character.bytes;
    }
  });
  return out;
}

std::string escape_uri_path(std::string_view path) {
  std::string out;
  for (const char c : path) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain = (byte < 0x80 && std::isalnum(byte) != 0) ||
                       std::string_view("/-._~").find(c) != std::string_view::npos;
    out += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return out;
}

std::size_t display_width(std::string_view text) {
  std::size_t width = 0;
  for_each_character(text, [&](const Character& character) { width += width_of(character.code); });
  return width;
}

std::string shorten(std::string_view text, std::size_t width) {
  if (display_width(text) <= width) return std::string(text);
  std::string out;
  std::size_t used = 1;
  for_each_character(text, [&](const Character& character) {
    used += width_of(character.code);
    if (used <= width) out += character.bytes;
  });
  return out + "…";
}

std::size_t count_characters(std::string_view text) {
  std::size_t count = 0;
  for_each_character(text, [&](const Character& /*character*/) { ++count; });
  return count;
}

std::size_t character_start(std::string_view text, std::size_t byte) {
  if (byte >= text.size()) return text.size();
  while (byte > 0 && is_continuation(text[byte])) --byte;
  return byte;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n\f\v";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return text.substr(0, 0);
  return text.substr(first, text.find_last_not_of(blanks) + 1 - first);
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return out.append(text);
}

std::vector<std::string> wrap_words(std::string_view text, std::size_t width) {
  std::vector<std::string> lines;
  while (!text.empty()) {
    const std::string_view word = text.substr(0, text.find(' '));
    text.remove_prefix(std::min(text.size(), word.size() + 1));
    if (lines.empty() || display_width(lines.back()) + display_width(word) >= width) {
      lines.emplace_back(word);
    } else {
      lines.back().append(" ").append(word);
    }
  }
  return lines;
}

}  // namespace gradsan::viz
