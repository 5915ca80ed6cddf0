// The small types that every other header uses.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace gradsan {

/// Element types, in the order of promotion. The default floating-point type is float64.
enum class DType : std::uint8_t { boolean, int64, float32, float64 };

/// PyTorch's name of the type: "bool", "int64", "float32" or "float64".
std::string_view dtype_name(DType dtype);

constexpr bool is_floating(DType dtype) { return dtype >= DType::float32; }

constexpr std::int64_t element_size(DType dtype) {
  return dtype == DType::boolean ? 1 : dtype == DType::float32 ? 4 : 8;
}

/// The DType whose elements are `T`.
template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else {
    static_assert(std::is_same_v<T, std::int64_t>, "elements are bool, std::int64_t, float or double");
    return DType::int64;
  }
}

/// A place in the source. As the parameter `CallSite where = {}` it is the caller's line.
struct CallSite : std::source_location {
  constexpr CallSite(std::source_location here = std::source_location::current())
      : std::source_location(here) {}
};

/// What every function of the engine throws.
class Error : public std::runtime_error {
 public:
  explicit Error(const std::string& message, CallSite where = {})
      : std::runtime_error(message), where_(where) {}

  /// The call that failed.
  CallSite where() const { return where_; }

 private:
  CallSite where_;
};

/// A borrowed list, for parameters: takes `{a, b}`, a vector, an array or a span.
template <class T>
class List {
 public:
  constexpr List() = default;
  constexpr List(std::initializer_list<T> items) : size_(items.size()) { data_ = items.begin(); }
  constexpr List(const T* data, std::size_t size) : data_(data), size_(size) {}
  template <class Container>
    requires std::is_convertible_v<decltype(std::declval<const Container&>().data()), const T*>
  constexpr List(const Container& items) : data_(items.data()), size_(items.size()) {}

  constexpr const T* data() const { return data_; }
  constexpr std::size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr const T* begin() const { return data_; }
  constexpr const T* end() const { return data_ + size_; }
  constexpr const T& operator[](std::size_t i) const { return data_[i]; }
  constexpr const T& back() const { return data_[size_ - 1]; }
  std::vector<T> vec() const { return {begin(), end()}; }

  friend bool operator==(List a, List b)
    requires std::is_arithmetic_v<T>
  {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }

 private:
  const T* data_ = nullptr;
  std::size_t size_ = 0;
};

namespace detail {
class Value;
}

class Tensor;
using IntList = List<std::int64_t>;
using TensorList = List<Tensor>;

/// A borrowed tensor or a number, for parameters. It also carries the caller's line into operators, which
/// cannot have a default argument.
class Operand {
 public:
  Operand(const Tensor& tensor, CallSite where = {}) : tensor_(&tensor), where_(where) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Operand(T number, CallSite where = {}) : where_(where) {
    if constexpr (std::is_floating_point_v<T>) {
      real_ = number;
    } else {
      integer_ = static_cast<std::int64_t>(number);
      dtype_ = std::is_same_v<T, bool> ? DType::boolean : DType::int64;
    }
  }

  CallSite where() const { return where_; }

 private:
  friend class detail::Value;
  const Tensor* tensor_ = nullptr;
  double real_ = 0;
  std::int64_t integer_ = 0;
  DType dtype_ = DType::float64;
  CallSite where_;
};

}  // namespace gradsan
