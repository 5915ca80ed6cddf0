// Runs the analyzers, with progress, and so that an interruption keeps the findings.
#pragma once

#include <filesystem>
#include <vector>

#include "cli/settings.hpp"

namespace gradsan::cli {

// If the gradient check is interrupted or runs out of memory, the report is that of `lint`, and says so.
Report analyze_traces(const std::vector<std::filesystem::path>& traces, const Settings& settings,
                      bool check_gradients);

// Within the memory of the machine or container, since the kernel's answer to more is to kill the process.
std::uint64_t default_replay_memory();

}  // namespace gradsan::cli
