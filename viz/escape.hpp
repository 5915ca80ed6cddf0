// Keeps users' text as text in each output format. Bytes that are not UTF-8 become U+FFFD everywhere.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace gradsan::viz {

// One line for a terminal: a tab becomes blanks, and any other control character its escape, such as `\x1b`.
std::string escape_terminal(std::string_view text);

// For the content of an element or a quoted attribute, in XML and HTML.
std::string escape_xml(std::string_view text);

// For the message of a workflow command, and for the value of one of its properties.
std::string escape_github_message(std::string_view text);
std::string escape_github_property(std::string_view text);

// Rewrites the control characters that JSON allows in a string, but a terminal obeys, as `\uXXXX`.
std::string escape_json_controls(std::string_view json);

// Percent-encodes all but slashes and the characters that a URI never reserves.
std::string escape_uri_path(std::string_view path);

// The columns that the text takes in a terminal or a fixed-width font.
std::size_t display_width(std::string_view text);

// The start of `text` in at most `width` columns, ending in an ellipsis if something is left out.
std::string shorten(std::string_view text, std::size_t width);

// The number of characters, which is how SARIF and editors count columns.
std::size_t count_characters(std::string_view text);

// The nearest position up to `byte` that does not split a character.
std::size_t character_start(std::string_view text, std::size_t byte);

std::string_view trim(std::string_view text);

std::string replace_all(std::string_view text, std::string_view from, std::string_view to);

// Breaks `text` at blanks into lines of about `width` columns.
std::vector<std::string> wrap_words(std::string_view text, std::size_t width);

}  // namespace gradsan::viz
