// Builds JSON text quickly: a recorded op on tiny tensors is mostly this.
#pragma once

#include <charconv>
#include <cstring>
#include <memory>

#include "engine/record/hooks.hpp"

namespace gradsan::detail::record {

/// A JSON string. Bytes that are no UTF-8 become U+FFFD.
struct Quoted {
  std::string_view text;
};

/// A JSON number with a point or an exponent, or the string "nan", "inf" or "-inf".
struct Real {
  double value;
};

class Text {
 public:
  Text& operator<<(char letter) {
    *room(1) = letter;
    ++size_;
    return *this;
  }
  template <size_t N>
  Text& operator<<(const char (&literal)[N]) {
    return *this << std::string_view(literal, N - 1);
  }
  Text& operator<<(std::string_view raw) {
    if (!raw.empty()) std::memcpy(room(raw.size()), raw.data(), raw.size());
    size_ += raw.size();
    return *this;
  }
  template <std::integral T>
  Text& operator<<(T number) {
    if (number >= 0 && number < 10) return *this << static_cast<char>('0' + number);
    append_integer(static_cast<int64_t>(number));
    return *this;
  }
  Text& operator<<(Quoted string);
  Text& operator<<(Real number);
  Text& operator<<(const Described& tensor);
  Text& operator<<(IntList numbers) {
    return list(numbers, [this](int64_t number) { *this << number; });
  }

  /// A JSON list, each item written by `write(item)`.
  template <class Items, class Write>
  Text& list(const Items& items, const Write& write) {
    *this << '[';
    for (const auto& item : items) {
      comma();
      write(item);
    }
    return *this << ']';
  }
  /// Separates from an earlier item of the same list, if there is one.
  Text& comma() { return size_ == 0 || data_[size_ - 1] == '[' ? *this : *this << ','; }

  std::string_view view() const { return {data_.get(), size_}; }
  bool empty() const { return size_ == 0; }
  Text& clear() {
    size_ = 0;
    return *this;
  }

 private:
  char* room(size_t count) {
    if (capacity_ - size_ < count) grow(count);
    return data_.get() + size_;
  }
  void grow(size_t count);
  void append_integer(int64_t number);

  std::unique_ptr<char[]> data_;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace gradsan::detail::record
