#pragma once

#include "analyzers/analyze.hpp"

namespace gradsan {

// Runs every rule over one trace. The findings have their rank if the run was distributed.
Report analyze_trace(const std::filesystem::path& path, const AnalysisOptions& options);

}  // namespace gradsan
