// One argument of an op, borrowed from the caller.
#pragma once

#include "engine/core/shape.hpp"
#include "gradsan/tensor.hpp"

namespace gradsan::detail {

/// Every accessor throws Error if the value is of another kind.
class Value {
 public:
  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    real,
    string,
    dtype,
    tensor,
    ints,
    reals,
    tensors
  };

  Value() = default;
  Value(std::nullopt_t) {}
  template <class T>
    requires std::is_arithmetic_v<T>
  Value(T number) {
    if constexpr (std::is_floating_point_v<T>) {
      kind_ = Kind::real;
      real_ = number;
    } else {
      kind_ = std::is_same_v<T, bool> ? Kind::boolean : Kind::integer;
      integer_ = static_cast<int64_t>(number);
    }
  }
  Value(DType dtype) : kind_(Kind::dtype), integer_(static_cast<int64_t>(dtype)) {}
  Value(std::string_view text) : Value(Kind::string, text.data(), text.size()) {}
  Value(const char* text) : Value(std::string_view(text)) {}
  Value(const std::string& text) : Value(std::string_view(text)) {}
  /// An undefined tensor is None.
  Value(const Tensor& tensor) : Value(tensor.defined() ? Kind::tensor : Kind::none, &tensor, 1) {}
  Value(IntList items) : Value(Kind::ints, items.data(), items.size()) {}
  Value(const Shape& items) : Value(IntList(items)) {}
  Value(const std::vector<int64_t>& items) : Value(IntList(items)) {}
  Value(List<double> items) : Value(Kind::reals, items.data(), items.size()) {}
  Value(TensorList items) : Value(Kind::tensors, items.data(), items.size()) {}
  Value(const std::vector<Tensor>& items) : Value(TensorList(items)) {}
  Value(const Operand& operand);
  template <class T>
  Value(const std::optional<T>& maybe) : Value(maybe ? Value(*maybe) : Value()) {}

  Kind kind() const { return kind_; }
  bool is_none() const { return kind_ == Kind::none; }
  bool is_number() const { return kind_ >= Kind::boolean && kind_ <= Kind::real; }
  bool is_tensor() const { return kind_ == Kind::tensor; }

  /// An undefined tensor for None.
  const Tensor& tensor() const { return is_tensor() ? *static_cast<const Tensor*>(items_) : no_tensor(); }
  int64_t integer() const;
  /// Any number.
  double real() const;
  bool flag() const;
  std::string_view string() const;
  DType dtype() const;
  /// None is an empty list, and an integer a list of one.
  IntList ints() const;
  List<double> reals() const;
  TensorList tensors() const;
  /// A number or a tensor, to pass on to a public function.
  Operand operand() const;

  int64_t integer_or(int64_t fallback) const { return is_none() ? fallback : integer(); }
  double real_or(double fallback) const { return is_none() ? fallback : real(); }
  DType dtype_or(DType fallback) const { return is_none() ? fallback : dtype(); }
  /// The tensor or the list of tensors; empty for every other kind.
  TensorList held_tensors() const {
    const bool holds = kind_ == Kind::tensor || kind_ == Kind::tensors;
    return holds ? TensorList(static_cast<const Tensor*>(items_), size_) : TensorList();
  }
  /// For messages. A tensor is shown as its type and sizes.
  std::string text() const;

 private:
  Value(Kind kind, const void* items, size_t size)
      : kind_(kind), size_(static_cast<std::uint32_t>(size)), items_(items) {}
  const Tensor& no_tensor() const;
  [[noreturn]] void expected(const char* what) const;

  Kind kind_ = Kind::none;
  std::uint32_t size_ = 0;
  union {
    int64_t integer_ = 0;
    double real_;
    const void* items_;
  };
};

using Values = List<Value>;

}  // namespace gradsan::detail
