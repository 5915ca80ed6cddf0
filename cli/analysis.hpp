// Runs the analyzers, with progress, and so that an interruption keeps the findings.
#pragma once

#include <filesystem>
#include <vector>

#include "cli/settings.hpp"

namespace gradsan::cli {

// If Ctrl-C or SIGTERM arrives during the gradient check, the report is that of `lint`, and says so.
Report analyze_traces(const std::vector<std::filesystem::path>& traces, const Settings& settings,
                      bool check_gradients);

// Whether an interrupted check may still be running in another thread.
bool check_was_abandoned();

}  // namespace gradsan::cli
