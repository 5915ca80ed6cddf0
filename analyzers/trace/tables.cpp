#include "analyzers/trace/tables.hpp"

namespace gradsan::trace {

Location Tables::location(Id site) const {
  const Site& entry = sites[site];
  return {.file = files[entry.file].path,
          .line = entry.line,
          .column = entry.col,
          .end_column = entry.end_col,
          .text = entry.text,
          .function = entry.function};
}

std::string_view Tables::name(Id tensor) const {
  const auto found = names.find(tensor);
  return found == names.end() ? std::string_view() : found->second;
}

}  // namespace gradsan::trace
