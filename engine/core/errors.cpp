#include "engine/core/errors.hpp"

#include "engine/core/state.hpp"
#include "engine/record/hooks.hpp"

namespace gradsan::detail {

std::string concat(Values parts) {
  std::string text;
  for (const Value& part : parts) text += part.text();
  return text;
}

std::string describe(CallSite where) { return concat({where.file_name(), ":", where.line()}); }

void fail_as(ErrorKind kind, Values message, TensorList tensors, const Node* node) {
  const bool located = thread_state.site != nullptr;
  std::string text = concat(message);
  if (located && !thread_state.op.empty()) text = concat({thread_state.op, ": ", text});
  record::error(kind, text, tensors, node);
  throw Error(
      located && current_site().line() != 0 ? concat({text, " (at ", describe(current_site()), ")"}) : text,
      current_site());
}

}  // namespace gradsan::detail
