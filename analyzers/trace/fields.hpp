// Typed and checked access to the fields of one parsed line. Only the reader includes this.
#pragma once

#include <fmt/core.h>
#include <simdjson.h>

#include <array>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "analyzers/trace/reader.hpp"

namespace gradsan::trace {

// The cause alone; the reader adds the file and the line.
struct Malformed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A JSON value, with the key that it came under for error messages.
struct Field {
  simdjson::dom::element value;
  std::string_view key;

  [[noreturn, gnu::cold, gnu::noinline]] void expected(std::string_view what) const {
    throw Malformed(fmt::format("`{}`: expected {}", key, what));
  }

  bool null() const { return value.is_null(); }

  std::int64_t integer() const {
    std::int64_t result = 0;
    if (value.get(result) != simdjson::SUCCESS) expected("an integer");
    return result;
  }

  // Nonnegative, and small enough that sums of a few cannot overflow.
  std::int64_t count() const {
    std::int64_t result = 0;
    if (value.get(result) != simdjson::SUCCESS || result < 0 || result > max_extent) {
      expected("an integer from 0 to 2^48");
    }
    return result;
  }

  Id id() const { return static_cast<Id>(count()); }

  int small() const {
    const std::int64_t result = integer();
    if (result < -(1 << 30) || result > (1 << 30)) expected("an integer of at most 2^30");
    return static_cast<int>(result);
  }

  bool flag() const {
    bool result = false;
    if (value.get(result) == simdjson::SUCCESS) return result;
    if (!value.is_int64()) expected("true or false");
    return integer() != 0;
  }

  std::string_view text() const {
    std::string_view result;
    if (value.get(result) != simdjson::SUCCESS) expected("a string");
    return result;
  }

  double real() const {
    double result = 0;
    if (value.get(result) == simdjson::SUCCESS) return result;
    std::string_view word = "nan";
    if (!null() && value.get(word) != simdjson::SUCCESS) expected("a number");
    if (word == "nan") return std::numeric_limits<double>::quiet_NaN();
    if (word != "inf" && word != "-inf") expected("a number");
    return word == "inf" ? HUGE_VAL : -HUGE_VAL;
  }

  simdjson::dom::array array() const {
    simdjson::dom::array result;
    if (value.get(result) != simdjson::SUCCESS) expected("a list");
    return result;
  }

  template <class T, class Convert>
  void list(std::vector<T>& out, Convert convert) const {
    out.clear();
    for (const auto item : array()) out.push_back(convert(Field{item, key}));
  }

  // The first N items of a list that has at least so many.
  template <std::size_t N>
  std::array<Field, N> tuple() const {
    std::array<Field, N> result;
    std::size_t size = 0;
    for (const auto item : array()) {
      result[size] = {item, key};
      if (++size == N) return result;
    }
    expected(fmt::format("a list of {} items", N));
  }

  template <class Enum, std::size_t N>
  Enum choice(const std::array<std::string_view, N>& names) const {
    const std::string_view word = text();
    for (std::size_t i = 0; i < N; ++i) {
      if (names[i] == word) return static_cast<Enum>(i);
    }
    expected(fmt::format("a known word such as \"{}\"", names[0]));
  }
};

// The keys of an object, gathered once. A key whose value is `null` counts as absent.
class Fields {
 public:
  void load(simdjson::dom::object object) {
    fields_.clear();
    for (const auto [key, value] : object) {
      if (!value.is_null()) fields_.push_back({value, key});
    }
  }

  void load(const Field& field) {
    simdjson::dom::object object;
    if (field.value.get(object) != simdjson::SUCCESS) field.expected("an object");
    load(object);
  }

  // Inlined, so that comparing with a literal key is a test of the length and a word or two.
  [[gnu::always_inline]] const Field* find(std::string_view key) const {
    for (const Field& field : fields_) {
      if (field.key.size() == key.size() && __builtin_memcmp(field.key.data(), key.data(), key.size()) == 0) {
        return &field;
      }
    }
    return nullptr;
  }

  [[gnu::always_inline]] const Field& operator[](std::string_view key) const {
    const Field* field = find(key);
    if (field == nullptr) missing(key);
    return *field;
  }

  [[gnu::always_inline]] bool flag(std::string_view key) const {
    const Field* field = find(key);
    return field != nullptr && field->flag();
  }
  [[gnu::always_inline]] Id id(std::string_view key) const {
    const Field* field = find(key);
    return field == nullptr ? 0 : field->id();
  }
  int small(std::string_view key) const {
    const Field* field = find(key);
    return field == nullptr ? 0 : field->small();
  }
  double real(std::string_view key) const {
    const Field* field = find(key);
    return field == nullptr ? 0 : field->real();
  }
  std::string text(std::string_view key) const {
    const Field* field = find(key);
    return field == nullptr ? std::string() : std::string(field->text());
  }
  template <class T, class Convert>
  [[gnu::always_inline]] void list(std::string_view key, std::vector<T>& out, Convert convert) const {
    if (const Field* field = find(key)) {
      field->list(out, convert);
    } else {
      out.clear();
    }
  }

 private:
  [[noreturn, gnu::cold, gnu::noinline]] static void missing(std::string_view key) {
    throw Malformed(fmt::format("the key `{}` is missing", key));
  }

  std::vector<Field> fields_;
};

inline constexpr auto as_id = [](const Field& field) { return field.id(); };
inline constexpr auto as_count = [](const Field& field) { return field.count(); };
inline constexpr auto as_real = [](const Field& field) { return field.real(); };

}  // namespace gradsan::trace
