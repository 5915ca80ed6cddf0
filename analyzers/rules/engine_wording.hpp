#pragma once

#include "analyzers/report.hpp"

namespace gradsan::rules {

// The rules speak of PyTorch. This puts their advice into the C++ engine's spelling.
void reword_for_engine(Report& report);

}  // namespace gradsan::rules
