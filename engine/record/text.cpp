#include "engine/record/text.hpp"

#include <bit>
#include <cmath>

namespace gradsan::detail::record {
namespace {

constexpr size_t longest_number = 32;

/// The length of the well-formed UTF-8 sequence that `text` starts with, or 0.
size_t sequence_length(std::string_view text) {
  const auto byte = [&](size_t i) { return static_cast<unsigned char>(text[i]); };
  const size_t length = byte(0) < 0xC2 ? 0 : byte(0) < 0xE0 ? 2 : byte(0) < 0xF0 ? 3 : byte(0) < 0xF5 ? 4 : 0;
  if (length == 0 || text.size() < length) return 0;
  const unsigned lowest = byte(0) == 0xE0 ? 0xA0 : byte(0) == 0xF0 ? 0x90 : 0x80;
  const unsigned highest = byte(0) == 0xED ? 0x9F : byte(0) == 0xF4 ? 0x8F : 0xBF;
  bool valid = byte(1) >= lowest && byte(1) <= highest;
  for (size_t i = 2; i < length; ++i) valid = valid && (byte(i) & 0xC0) == 0x80;
  return valid ? length : 0;
}

/// Ids have up to eight digits, which are worked out side by side in one word. It may write eight bytes.
[[gnu::always_inline]] inline char* write_field(char* out, std::uint64_t number) {
  if (number < 10) {
    *out = static_cast<char>('0' + number);
    return out + 1;
  }
  if (number >= 100'000'000 || std::endian::native != std::endian::little) {
    return std::to_chars(out, out + longest_number, number).ptr;
  }
  const std::uint64_t fours = number / 10'000 | (number % 10'000) << 32;
  const std::uint64_t high_twos = (fours * 10'486 >> 20) & 0x0000007F0000007F;  // Each half over 100.
  const std::uint64_t twos = high_twos | (fours - 100 * high_twos) << 16;
  const std::uint64_t tens = (twos * 103 >> 10) & 0x000F000F000F000F;  // Each quarter over 10.
  const std::uint64_t digits = tens | (twos - 10 * tens) << 8;
  const int leading_zeros = std::countr_zero(digits) / 8;
  const std::uint64_t text = (digits | 0x3030303030303030) >> (8 * leading_zeros);
  std::memcpy(out, &text, sizeof text);
  return out + 8 - leading_zeros;
}

}  // namespace

void Text::grow(size_t count) {
  capacity_ = 2 * (size_ + count) + 256;
  auto larger = std::make_unique_for_overwrite<char[]>(capacity_);
  std::copy_n(data_.get(), size_, larger.get());
  data_ = std::move(larger);
}

void Text::append_integer(int64_t number) {
  char* out = room(longest_number);
  size_ +=
      (number >= 0 ? write_field(out, number) : std::to_chars(out, out + longest_number, number).ptr) - out;
}

Text& Text::operator<<(Quoted string) {
  *this << '"';
  for (std::string_view rest = string.text; !rest.empty();) {
    const auto byte = static_cast<unsigned char>(rest[0]);
    const size_t length = byte < 0x80 ? 1 : sequence_length(rest);
    if (byte == '"' || byte == '\\') {
      *this << '\\' << rest[0];
    } else if (byte < 0x20) {
      *this << "\\u00" << "0123456789abcdef"[byte >> 4] << "0123456789abcdef"[byte & 15];
    } else {
      *this << (length == 0 ? std::string_view("\\ufffd") : rest.substr(0, length));
    }
    rest.remove_prefix(std::max<size_t>(length, 1));
  }
  return *this << '"';
}

Text& Text::operator<<(Real number) {
  if (std::isnan(number.value)) return *this << "\"nan\"";
  if (std::isinf(number.value)) return *this << Quoted{number.value > 0 ? "inf" : "-inf"};
  char* out = room(longest_number);
  const std::string_view digits(out, std::to_chars(out, out + longest_number, number.value).ptr);
  size_ += digits.size();
  return digits.find_first_of(".e") == std::string_view::npos ? *this << ".0" : *this;
}

Text& Text::operator<<(const Described& tensor) {
  char* const start = room(8 * longest_number);
  char* out = start;
  const std::uint64_t fields[] = {tensor.tensor,
                                  tensor.storage,
                                  tensor.layout,
                                  static_cast<std::uint64_t>(tensor.offset),
                                  static_cast<std::uint64_t>(tensor.version),
                                  tensor.flags,
                                  tensor.base};
  for (const std::uint64_t field : fields) {
    *out = out == start ? '[' : ',';
    out = write_field(out + 1, field);
  }
  *out = ']';
  size_ += out + 1 - start;
  return *this;
}

}  // namespace gradsan::detail::record
