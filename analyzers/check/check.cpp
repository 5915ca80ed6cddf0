#include "analyzers/check/check.hpp"

namespace gradsan {

CheckResult check_gradients(const std::filesystem::path& /*trace*/, const AnalysisOptions& /*options*/) {
  return {};
}

}  // namespace gradsan
