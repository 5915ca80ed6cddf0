#include "engine/dispatch/schema.hpp"

#include <charconv>
#include <cstdio>
#include <cstdlib>

namespace gradsan::detail {
namespace {

using Text = std::string_view;

[[noreturn]] void malformed(Text what, Text text) {
  std::fprintf(stderr, "gradsan: %s\n", concat({"an op's definition has ", what, ": ", text}).c_str());
  std::abort();
}

Text trim(Text text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

/// Removes and returns what comes before the first `separator` outside brackets.
Text take_until(Text& text, char separator) {
  size_t end = 0;
  for (int depth = 0; end < text.size() && (depth > 0 || text[end] != separator); ++end) {
    depth += (text[end] == '[') - (text[end] == ']');
  }
  const Text taken = text.substr(0, end);
  text = trim(text.substr(std::min(end + 1, text.size())));
  return trim(taken);
}

template <class T>
bool parse_number(Text text, T& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size();
}

Value parse_list(Text items) {
  static auto& lists = *new std::vector<std::vector<int64_t>>;  // Schemas point into these until the end.
  std::vector<int64_t>& list = lists.emplace_back();
  while (!items.empty()) {
    if (!parse_number(take_until(items, ','), list.emplace_back())) malformed("a bad default", items);
  }
  return list;
}

Value parse_default(Text text) {
  if (text == "None") return {};
  if (text == "True" || text == "False") return text == "True";
  if (text.starts_with('\'') || text.starts_with('"')) return text.substr(1, text.size() - 2);
  if (text.starts_with('[')) return parse_list(text.substr(1, text.size() - 2));
  if (int64_t integer = 0; parse_number(text, integer)) return integer;
  if (double real = 0; parse_number(text, real)) return real;
  malformed("a bad default", text);
}

Param parse_param(Text text) {
  const Text type = take_until(text, ' ');
  Param param{.name = take_until(text, '=')};
  const bool holds_tensors = type.starts_with("Tensor");
  param.is_tensor_list = holds_tensors && type.ends_with("[]");
  param.is_tensor = holds_tensors && !param.is_tensor_list;
  param.optional = type.find('?') != Text::npos;
  param.has_default = !text.empty();
  if (param.has_default) param.fallback = parse_default(text);
  return param;
}

size_t tensor_param(const Schema& schema, Text name) {
  for (size_t i = 0; i < schema.params.size(); ++i) {
    const Param& param = schema.params[i];
    if (param.name == name && (param.is_tensor || param.is_tensor_list)) return i;
  }
  malformed("no tensor argument to save by the name", name);
}

SaveRule parse_save(const Schema& schema, Text text) {
  SaveRule rule{.name = take_until(text, ' ')};
  rule.is_result = rule.name == "result" ||
                   (rule.name.starts_with("result") && parse_number(rule.name.substr(6), rule.index));
  if (!rule.is_result) rule.index = tensor_param(schema, rule.name);
  if (text.empty()) return rule;
  if (take_until(text, ' ') != "for") malformed("a bad entry in saves", rule.name);
  for (rule.wanted_by = 0; !text.empty();)
    rule.wanted_by |= 1U << tensor_param(schema, take_until(text, ' '));
  return rule;
}

}  // namespace

Schema parse_schema(const OpDef& definition) {
  Text rest = definition.schema;
  if (!rest.ends_with(')') || !!definition.composite == !!definition.forward) {
    malformed("a bad schema, or not exactly one of composite and forward", rest);
  }
  rest.remove_suffix(1);
  Text overloads = take_until(rest, '(');
  Schema schema{.name = take_until(overloads, '.')};
  schema.in_place_name = std::string(schema.name) + "_";
  do {
    const Text overload = take_until(overloads, '|');
    schema.overloads.push_back(overload == "default" ? Text() : overload);
  } while (!overloads.empty());
  while (!rest.empty()) {
    const Text param = take_until(rest, ',');
    schema.open_ended = param == "...";
    if (param != "..." && param != "*") schema.params.push_back(parse_param(param));
  }
  for (Text saves = definition.saves; !saves.empty();) {
    const Text entry = take_until(saves, ',');
    schema.saves_layout = schema.saves_layout || entry == "layout";
    if (entry != "layout") schema.saves.push_back(parse_save(schema, entry));
  }
  return schema;
}

}  // namespace gradsan::detail
