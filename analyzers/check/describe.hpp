// Puts a wrong gradient into words.
#pragma once

#include "analyzers/check/ledger.hpp"

namespace gradsan::check {

// The finding for a step whose backward is wrong. `subject` names the gradient ("the gradient of input 1")
// and `fault` completes the sentence ("has the wrong sign").
Finding blame(const Setting& setting, const Step& step, const std::string& subject, const std::string& fault);

// "its input", or "input 2 (`weight`)".
std::string name_of_input(const Setting& setting, const Step& step, std::size_t input);

// The kind of error that the comparison shows.
std::string fault_in(const Comparison& comparison, const Geometry& geometry, double roundoff);
std::string fault_by_factor(double factor);

// Adds the element at `position` with both its values, and samples to plot.
void add_evidence(Finding& finding, const Comparison& comparison, const Geometry& geometry,
                  std::int64_t position, double numerical);
// Adds the node, the pass and the seed, as the last sentence.
void add_provenance(Finding& finding, const Setting& setting, const Step& step);

// The note for a step that passes on a gradient although its true derivative is zero.
Finding straight_through_note(const Setting& setting, const Step& step, std::size_t input);

}  // namespace gradsan::check
