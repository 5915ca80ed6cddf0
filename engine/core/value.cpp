#include "engine/core/value.hpp"

#include <charconv>

#include "engine/core/errors.hpp"

namespace gradsan {

std::string_view dtype_name(DType dtype) {
  constexpr std::string_view names[] = {"bool", "int64", "float32", "float64"};
  return names[static_cast<std::size_t>(dtype)];
}

namespace detail {
namespace {

template <class T>
std::string list_text(List<T> items) {
  std::string text = "[";
  for (const T& item : items) text += (text.size() > 1 ? ", " : "") + Value(item).text();
  return text + "]";
}

}  // namespace

Value::Value(const Operand& operand) {
  if (operand.tensor_ != nullptr) {
    *this = Value(*operand.tensor_);
  } else if (operand.dtype_ == DType::float64) {
    *this = Value(operand.real_);
  } else {
    *this = operand.dtype_ == DType::int64 ? Value(operand.integer_) : Value(operand.integer_ != 0);
  }
}

void Value::expected(const char* what) const { fail("expected ", what, ", got ", text()); }

const Tensor& Value::no_tensor() const {
  static const Tensor undefined;
  if (!is_none()) expected("a tensor");
  return undefined;
}

int64_t Value::integer() const {
  if (kind_ != Kind::integer && kind_ != Kind::boolean) expected("an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) expected("a number");
  return kind_ == Kind::real ? real_ : static_cast<double>(integer_);
}

bool Value::flag() const {
  if (kind_ != Kind::integer && kind_ != Kind::boolean) expected("true or false");
  return integer_ != 0;
}

std::string_view Value::string() const {
  if (kind_ != Kind::string) expected("a string");
  return {static_cast<const char*>(items_), size_};
}

DType Value::dtype() const {
  if (kind_ != Kind::dtype) expected("a dtype");
  return static_cast<DType>(integer_);
}

IntList Value::ints() const {
  if (kind_ == Kind::ints) return {static_cast<const int64_t*>(items_), size_};
  if (kind_ == Kind::integer) return {&integer_, 1};
  if (!is_none() && !(kind_ > Kind::ints && size_ == 0)) expected("a list of integers");
  return {};
}

List<double> Value::reals() const {
  if (kind_ == Kind::reals) return {static_cast<const double*>(items_), size_};
  if (!is_none() && !(kind_ >= Kind::ints && size_ == 0)) expected("a list of numbers");
  return {};
}

TensorList Value::tensors() const {
  if (kind_ == Kind::tensors) return held_tensors();
  if (!is_none() && !(kind_ >= Kind::ints && size_ == 0)) expected("a list of tensors");
  return {};
}

Operand Value::operand() const {
  if (is_tensor()) return tensor();
  if (kind_ == Kind::boolean) return flag();
  return kind_ == Kind::integer ? Operand(integer_) : Operand(real());
}

std::string Value::text() const {
  switch (kind_) {
    case Kind::none:
      return "None";
    case Kind::boolean:
      return flag() ? "true" : "false";
    case Kind::integer:
      return std::to_string(integer_);
    case Kind::real: {
      char digits[32];
      return {digits, std::to_chars(digits, digits + sizeof digits, real_).ptr};
    }
    case Kind::string:
      return std::string(string());
    case Kind::dtype:
      return std::string(dtype_name(dtype()));
    case Kind::tensor:
      return std::string(dtype_name(tensor().dtype())) + list_text(tensor().sizes());
    case Kind::ints:
      return list_text(ints());
    case Kind::reals:
      return list_text(reals());
    case Kind::tensors:
      return list_text(tensors());
  }
  return {};
}

}  // namespace detail
}  // namespace gradsan
