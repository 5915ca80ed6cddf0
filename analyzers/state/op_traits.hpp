// What the rules need to know about an ATen op beyond its schema.
#pragma once

#include "analyzers/trace/events.hpp"

namespace gradsan::state {

struct OpTraits {
  bool known = false;
  bool view = false;
  bool shape_only = false;  // reads no element of its operands
  bool random = false;
  bool metadata = false;    // writes sizes and strides, and no element
  bool resizes = false;     // `resize_`, `resize_as_` and `set_`
  bool fills = false;       // writes every element of its destination and reads none
  bool scatters = false;    // writes elements that an index or a mask picks
  bool gathers = false;     // reads elements that an index or a mask picks
  bool idempotent = false;  // doing it twice to an element equals doing it once
  bool rounds = false;      // its derivative is zero wherever it has one
  bool mixes = false;       // an element of the result depends on many elements of an operand
  bool norm = false;
  bool listwise = false;  // works on lists of tensors, pairwise
};

OpTraits traits_of(const trace::Def& def);

// The argument called `name`, or null.
const trace::Arg* argument(const trace::Op& op, const trace::Def& def, std::string_view name);

}  // namespace gradsan::state
