// A recorded computation in the form in which it is replayed: a function from variables to a weighted sum.
//
// A custom Function or an op that the engine lacks divides a pass. Its outputs become variables, whose
// gradient should be the one that it received, and its operands enter the sum with the gradients that it
// passed on. So everything around it is checked whether or not it is right itself, and each error has one
// culprit.
#pragma once

#include <set>

#include "analyzers/check/geometry.hpp"
#include "analyzers/check/steps.hpp"
#include "analyzers/check/values.hpp"

namespace gradsan::check {

// One state of a storage.
struct Slot {
  Geometry geometry;
  std::string_view dtype;    // as recorded
  Tensor value;              // of a constant or a variable
  std::size_t last_use = 0;  // the index of an instruction, or past them all
};

struct Read {
  std::size_t slot = 0;
  Geometry geometry;
  bool held = false;    // it counts as a constant
  bool at_cut = false;  // autograd took it for a constant, and the replay does not
};

struct Instruction {
  enum class Kind : std::uint8_t {
    call,
    copy,   // the result is the last operand
    add,    // the sum of two operands
    gate,   // the third operand where the second is not zero, else the first
    patch,  // the operand with `patches` written over it, and its gradient unchanged
  };
  struct Result {
    std::size_t slot = 0;
    Geometry geometry;
    std::size_t into = Step::fresh;
  };

  Kind kind = Kind::call;
  const Step* step = nullptr;
  std::vector<Read> in;
  std::vector<Result> out;
  bool kink = false;
  std::vector<Tensor> anchors;  // by operand: the recorded value, at which the derivative is to be taken
  Tensor choice;                // the recorded mask or indices
  std::vector<std::pair<Geometry, Tensor>> patches;
  bool followed_write = false;  // it is an unrecorded write, replayed as what it really computes
  double roundoff = 0;
};

// A tensor whose gradient the trace has. Gradients are compared over its span in the storage.
struct Target {
  enum class Kind : std::uint8_t { leaf, input, output, entry };
  struct Term {
    const trace::Gradient* gradient = nullptr;
    Geometry geometry;
    double factor = 1;
  };

  Kind kind = Kind::leaf;
  TensorRef ref;
  Geometry geometry;  // at offset 0
  const Step* step = nullptr;
  std::size_t index = 0;
  std::vector<std::size_t> variables;
  std::vector<Term> recorded;  // its recorded gradient is their sum
};

struct Variable {
  std::size_t slot = 0;  // flat
  std::size_t target = 0;
  std::int64_t start = 0;  // within the target's span
};

struct Seed {
  Read read;
  Tensor weight;
  const trace::Gradient* value = nullptr;  // the recorded value of a root
  Tensor output;                           // that of a Function's output
};

struct Program {
  const trace::Tables* tables = nullptr;
  std::vector<Slot> slots;
  std::vector<Instruction> instructions;
  std::vector<Variable> variables;
  std::vector<Target> targets;
  std::vector<Seed> seeds;

  double roundoff = 0;       // of the coarsest type in it
  std::set<Origin> origins;  // what lies hidden behind its constants, and its unrecorded writes
  std::string doubt;         // why a disagreement would prove nothing
  std::string blind;         // why a followed path may be incomplete
};

bool touches_complex(const Step& step, const trace::Tables& tables);
bool reads_sparse(const Step& step, const trace::Tables& tables);
// Whether the replay takes the step's outputs from the trace.
bool is_given(const Step& step, const trace::Tables& tables);

// These throw Unverifiable. A pass is planned as autograd saw it, but for the places in `follow`.
Program plan_pass(const Pass& pass, const trace::Tables& tables, Values& values,
                  const std::set<Origin>& follow = {});
enum class Choices : std::uint8_t { recorded, free };
Program plan_function(const Pass& pass, const Step& function, const trace::Tables& tables, Values& values,
                      Choices choices);

}  // namespace gradsan::check
