// Visits the elements of several tensors together, as rows that are as long as the layouts allow.
#pragma once

#include "engine/core/tensor_impl.hpp"

namespace gradsan::detail {

class Walk {
 public:
  static constexpr size_t max_operands = 5;

  /// The others are broadcast to the first, whose order in memory is the order of the walk.
  explicit Walk(List<const TensorImpl*> operands);

  int64_t count() const { return count_; }
  /// In bytes, between the elements of a row.
  int64_t step(size_t operand) const { return dims_[0].steps[operand]; }

  /// Calls `visit(pointers, length)` for the rows that hold the elements from `begin` to `end`.
  template <class Visit>
  void rows(int64_t begin, int64_t end, Visit&& visit) const {
    if (begin >= end) return;
    Cursor cursor = seek(begin);
    for (int64_t left = end - begin;;) {
      const int64_t length = std::min(left, dims_[0].size - cursor.position[0]);
      visit(cursor.pointers, length);
      left -= length;
      if (left == 0) return;
      next_row(cursor);
    }
  }

 private:
  struct Dim {
    int64_t size;
    int64_t steps[max_operands];
  };
  struct Cursor {
    std::byte* pointers[max_operands];
    Shape position;
  };
  void merge_dims();
  Cursor seek(int64_t element) const;
  void next_row(Cursor& cursor) const;

  Small<Dim, 5> dims_;  ///< Innermost first.
  std::byte* first_[max_operands];
  size_t operands_;
  int64_t count_;
};

/// Copies `count` elements, with steps in bytes.
using Convert = void (*)(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step,
                         int64_t count);
Convert converter(DType to, DType from);

/// Dense strides for `sizes` that order the dimensions as the first of `models` that has an opinion does.
Shape strides_like(IntList sizes, List<const TensorImpl*> models);

/// Adds `source` to the floating `target` of the same type, whose elements may share addresses.
void accumulate_elements(const Tensor& target, const Tensor& source);

}  // namespace gradsan::detail
