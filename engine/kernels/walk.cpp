#include "engine/kernels/walk.hpp"

#include <cstring>
#include <limits>

#include "engine/core/errors.hpp"
#include "engine/kernels/memory.hpp"

namespace gradsan::detail {
namespace {

/// In elements, along dimension `dim` of `rank` after broadcasting.
int64_t broadcast_stride(const TensorImpl& tensor, size_t dim, size_t rank) {
  if (dim + tensor.sizes.size() < rank) return 0;
  const size_t own = dim + tensor.sizes.size() - rank;
  return tensor.sizes[own] == 1 ? 0 : tensor.strides[own];
}

void check_broadcasts(IntList from, IntList to) {
  bool fits = from.size() <= to.size();
  for (size_t d = 1; fits && d <= from.size(); ++d) {
    fits = from[from.size() - d] == 1 || from[from.size() - d] == to[to.size() - d];
  }
  require(fits, "sizes ", from, " do not broadcast to ", to);
}

/// Bools are read as bytes, since data that came from outside may hold any of them.
template <class To, class From>
To convert_one(From value) {
  if constexpr (std::is_same_v<From, std::uint8_t> || std::is_same_v<To, std::uint8_t>) {
    return static_cast<To>(value != 0);
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return value >= -0x1p63 && value < 0x1p63 ? static_cast<To>(value) : std::numeric_limits<To>::min();
  } else {
    return static_cast<To>(value);
  }
}

template <class To, class From>
void convert(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step, int64_t count) {
  To* out = reinterpret_cast<To*>(to);
  const From* in = reinterpret_cast<const From*>(from);
  const int64_t out_step = to_step / int64_t{sizeof(To)}, in_step = from_step / int64_t{sizeof(From)};
  if (out_step == 1 && in_step == 0) {
    const To value = convert_one<To>(*in);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = value;
  } else if (out_step != 1 || in_step != 1) {
    for (int64_t i = 0; i < count; ++i) out[i * out_step] = convert_one<To>(in[i * in_step]);
  } else if constexpr (std::is_same_v<To, From>) {
    std::memmove(out, in, count * sizeof(To));
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) out[i] = convert_one<To>(in[i]);
  }
}

template <class To>
constexpr Convert converters_to[] = {convert<To, std::uint8_t>, convert<To, int64_t>, convert<To, float>,
                                     convert<To, double>};

/// Positive if dimension `a` should lie outside `b`, negative if inside, and 0 if no model says.
int compare_dims(size_t a, size_t b, IntList sizes, List<const TensorImpl*> models) {
  for (const TensorImpl* model : models) {
    const int64_t stride_a = broadcast_stride(*model, a, sizes.size());
    const int64_t stride_b = broadcast_stride(*model, b, sizes.size());
    if (stride_a == 0 || stride_b == 0) continue;
    if (stride_a != stride_b) return stride_a > stride_b ? 1 : -1;
    if (sizes[a] > sizes[b]) return 1;
  }
  return 0;
}

template <class T>
void accumulate(const Walk& walk) {
  const int64_t out_step = walk.step(0) / int64_t{sizeof(T)}, in_step = walk.step(1) / int64_t{sizeof(T)};
  walk.rows(0, walk.count(), [&](std::byte* const* pointers, int64_t length) {
    T* out = reinterpret_cast<T*>(pointers[0]);
    const T* in = reinterpret_cast<const T*>(pointers[1]);
    for (int64_t i = 0; i < length; ++i) out[i * out_step] += in[i * in_step];
  });
}

}  // namespace

Walk::Walk(List<const TensorImpl*> operands) : operands_(operands.size()), count_(operands[0]->numel) {
  const IntList sizes = operands[0]->sizes;
  for (size_t k = 0; k < operands_; ++k) {
    if (k > 0) check_broadcasts(operands[k]->sizes, sizes);
    first_[k] = operands[k]->first_byte();
  }
  for (size_t d = sizes.size(); count_ > 0 && d-- > 0;) {
    if (sizes[d] == 1) continue;
    Dim dim{sizes[d], {}};
    for (size_t k = 0; k < operands_; ++k) {
      dim.steps[k] = broadcast_stride(*operands[k], d, sizes.size()) * element_size(operands[k]->dtype);
    }
    size_t place = dims_.size();
    while (place > 0 && dims_[place - 1].steps[0] > dim.steps[0]) --place;
    dims_.insert(place, dim);
  }
  if (dims_.empty()) dims_.push_back({1, {}});
  merge_dims();
}

void Walk::merge_dims() {
  size_t last = 0;
  for (size_t d = 1; d < dims_.size(); ++d) {
    bool continues = true;
    for (size_t k = 0; k < operands_; ++k) {
      continues = continues && dims_[d].steps[k] == dims_[last].steps[k] * dims_[last].size;
    }
    if (continues) {
      dims_[last].size *= dims_[d].size;
    } else {
      dims_[++last] = dims_[d];
    }
  }
  dims_.resize(last + 1);
}

Walk::Cursor Walk::seek(int64_t element) const {
  Cursor cursor{{}, Shape(dims_.size())};
  std::copy_n(first_, operands_, cursor.pointers);
  for (size_t d = 0; element > 0; element /= dims_[d++].size) {
    cursor.position[d] = element % dims_[d].size;
    for (size_t k = 0; k < operands_; ++k) cursor.pointers[k] += cursor.position[d] * dims_[d].steps[k];
  }
  return cursor;
}

void Walk::next_row(Cursor& cursor) const {
  for (size_t d = 0;; ++d) {
    const bool advances = d > 0 && cursor.position[d] + 1 < dims_[d].size;
    const int64_t change = advances ? 1 : -cursor.position[d];
    cursor.position[d] += change;
    for (size_t k = 0; k < operands_; ++k) cursor.pointers[k] += change * dims_[d].steps[k];
    if (advances) return;
  }
}

Convert converter(DType to, DType from) {
  constexpr const Convert* table[] = {converters_to<std::uint8_t>, converters_to<int64_t>,
                                      converters_to<float>, converters_to<double>};
  return table[static_cast<size_t>(to)][static_cast<size_t>(from)];
}

Shape strides_like(IntList sizes, List<const TensorImpl*> models) {
  count_elements(sizes);
  Shape order;  // Innermost first.
  for (size_t d = sizes.size(); d-- > 0;) order.push_back(d);
  for (size_t i = 1; i < order.size(); ++i) {
    size_t moving = i;
    for (size_t j = i; j-- > 0;) {
      const int comparison = compare_dims(order[j], order[moving], sizes, models);
      if (comparison < 0) break;
      if (comparison > 0) std::swap(order[j], order[std::exchange(moving, j)]);
    }
  }
  Shape strides(sizes.size());
  int64_t stride = 1;
  for (const int64_t d : order) {
    strides[d] = stride;
    stride *= std::max<int64_t>(sizes[d], 1);
  }
  return strides;
}

void accumulate_elements(const Tensor& target, const Tensor& source) {
  require(is_floating(target.dtype()) && source.dtype() == target.dtype(), "cannot add ", source, " to ",
          target);
  const Walk walk({&impl(target), &impl(source)});
  target.dtype() == DType::float32 ? accumulate<float>(walk) : accumulate<double>(walk);
}

}  // namespace gradsan::detail
