// Receives a trace's events in order. An event is valid only during the call; copy what you keep.
#pragma once

#include "analyzers/trace/events.hpp"

namespace gradsan::trace {

class Listener {
 public:
  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  virtual ~Listener() = default;

  virtual void on(const Header& /*event*/) {}
  virtual void on(const Module& /*event*/) {}
  virtual void on(const Name& /*event*/) {}
  virtual void on(const Mention& /*event*/) {}
  virtual void on(const Op& /*event*/) {}
  virtual void on(const Node& /*event*/) {}
  virtual void on(const Function& /*event*/) {}
  virtual void on(const FunctionEnd& /*event*/) {}
  virtual void on(const Cut& /*event*/) {}
  virtual void on(const NoGrad& /*event*/) {}
  virtual void on(const Assign& /*event*/) {}
  virtual void on(const Escape& /*event*/) {}
  virtual void on(const Write& /*event*/) {}
  virtual void on(const Resize& /*event*/) {}
  virtual void on(const Hook& /*event*/) {}
  virtual void on(const Vmap& /*event*/) {}
  virtual void on(const VmapEnd& /*event*/) {}
  virtual void on(const Backward& /*event*/) {}
  virtual void on(const Run& /*event*/) {}
  virtual void on(const NonFinite& /*event*/) {}
  virtual void on(const Altered& /*event*/) {}
  virtual void on(const BackwardEnd& /*event*/) {}
  virtual void on(const Optimizer& /*event*/) {}
  virtual void on(const Step& /*event*/) {}
  virtual void on(const StepEnd& /*event*/) {}
  virtual void on(const Scaler& /*event*/) {}
  virtual void on(const SetGrad& /*event*/) {}
  virtual void on(const Parameter& /*event*/) {}
  virtual void on(const Dead& /*event*/) {}
  virtual void on(const Holders& /*event*/) {}
  virtual void on(const Kept& /*event*/) {}
  virtual void on(const Error& /*event*/) {}
  virtual void on(const Gap& /*event*/) {}
  virtual void on(const Window& /*event*/) {}
  virtual void on(const End& /*event*/) {}
  virtual void on(const Value& /*event*/) {}
  virtual void on(const Gradient& /*event*/) {}
  virtual void on(const Norms& /*event*/) {}
  virtual void on(const EscapeProbe& /*event*/) {}
  virtual void on(const FunctionProbe& /*event*/) {}

  // After the last event, whether or not the trace is complete.
  virtual void finish() {}
};

}  // namespace gradsan::trace
