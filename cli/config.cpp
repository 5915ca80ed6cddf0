#include "cli/config.hpp"

#include <fmt/core.h>

#define TOML_ENABLE_FORMATTERS 0
#include <toml++/toml.h>

#include "cli/errors.hpp"
#include "cli/files.hpp"

namespace gradsan::cli {
namespace {

toml::table parse_toml(const fs::path& file, std::string_view text) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw UsageError(fmt::format("{}:{}: {}", file.string(), error.source().begin.line, error.description()));
  }
}

// A project's file that does not mention gradsan is left unparsed: its faults are not ours to report.
bool configures_gradsan(const fs::path& pyproject) {
  if (!is_file(pyproject)) return false;
  const std::string text = read_text(pyproject);
  return text.find("gradsan") != std::string::npos && parse_toml(pyproject, text)["tool"]["gradsan"];
}

const Option& option_for(std::string_view key) {
  std::vector<std::string_view> keys;
  for (const Option& option : all_options()) {
    if (option.key == Key::none) continue;
    if (option.name == key) return option;
    keys.push_back(option.name);
  }
  throw UsageError(unknown_name("key", key, keys));
}

std::string string_of(const toml::node& node, const char* expected) {
  if (!node.is_string()) throw UsageError(fmt::format("expected {}", expected));
  return node.as_string()->get();
}

// The value as it would be written on the command line, once for each use of the option.
std::vector<std::string> texts_of(Key type, const toml::node& node) {
  std::vector<std::string> texts;
  if (type == Key::boolean) {
    if (!node.is_boolean()) throw UsageError("expected true or false");
    texts.emplace_back(node.as_boolean()->get() ? "true" : "false");
  } else if (type == Key::scalar) {
    texts.push_back(node.is_integer() ? std::to_string(node.as_integer()->get())
                                      : string_of(node, "a string or a whole number"));
  } else if (type == Key::table) {
    if (!node.is_table()) throw UsageError(R"(expected a table such as { stale-gradient = "error" })");
    for (const auto& [key, value] : *node.as_table()) {
      texts.push_back(fmt::format("{}={}", key.str(), string_of(value, R"("note", "warning" or "error")")));
    }
  } else if (node.is_array()) {
    for (const toml::node& item : *node.as_array()) texts.push_back(string_of(item, "a list of strings"));
  } else {
    texts.push_back(string_of(node, "a list of strings"));
  }
  return texts;
}

}  // namespace

fs::path find_config() {
  for (fs::path folder = fs::current_path();; folder = folder.parent_path()) {
    if (is_file(folder / "gradsan.toml")) return folder / "gradsan.toml";
    if (configures_gradsan(folder / "pyproject.toml")) return folder / "pyproject.toml";
    std::error_code ignored;
    if (!folder.has_relative_path() || fs::exists(folder / ".git", ignored)) return {};
  }
}

std::vector<Assignment> read_config(const fs::path& file) {
  const toml::table document = parse_toml(file, read_text(file));
  const auto section = document["tool"]["gradsan"];
  if (!section.is_table() && (section || file.filename() == "pyproject.toml")) {
    throw UsageError(fmt::format("{} has no table [tool.gradsan]", file.string()));
  }
  const fs::path folder = fs::absolute(file).lexically_normal().parent_path();
  std::vector<Assignment> assignments;
  for (const auto& [key, node] : section ? *section.as_table() : document) {
    std::string origin = fmt::format("{}:{}", file.string(), key.source().begin.line);
    try {
      const Option& option = option_for(key.str());
      origin += fmt::format(": {}", option.name);
      for (const std::string& text : texts_of(option.key, node)) {
        assignments.push_back({&option, {text, folder}, origin});
      }
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("{}: {}", origin, error.what()));
    }
  }
  return assignments;
}

}  // namespace gradsan::cli
