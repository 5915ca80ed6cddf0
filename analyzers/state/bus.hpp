// Hands each event to just those that have an `on` for it, so that a rule costs nothing on other events.
#pragma once

#include <tuple>
#include <vector>

#include "analyzers/trace/events.hpp"

namespace gradsan::state {

struct Overwrite;

template <class... Events>
class BasicBus {
 public:
  template <class Subscriber>
  void subscribe(Subscriber& subscriber) {
    (subscribe_to<Events>(subscriber), ...);
  }

  template <class Event>
  void publish(const Event& event) const {
    for (const auto& handler : std::get<Handlers<Event>>(handlers_)) handler.call(handler.subscriber, event);
  }

 private:
  template <class Event>
  struct Handler {
    void* subscriber;
    void (*call)(void*, const Event&);
  };
  template <class Event>
  using Handlers = std::vector<Handler<Event>>;

  template <class Event, class Subscriber>
  void subscribe_to(Subscriber& subscriber) {
    if constexpr (requires(const Event& event) { subscriber.on(event); }) {
      std::get<Handlers<Event>>(handlers_).push_back(
          {&subscriber, [](void* self, const Event& event) { static_cast<Subscriber*>(self)->on(event); }});
    }
  }

  std::tuple<Handlers<Events>...> handlers_;
};

using Bus =
    BasicBus<trace::Name, trace::Mention, trace::Op, trace::Node, trace::Function, trace::FunctionEnd,
             trace::Cut, trace::NoGrad, trace::Assign, trace::Escape, trace::Write, trace::Resize,
             trace::Hook, trace::Vmap, trace::VmapEnd, trace::Backward, trace::Run, trace::NonFinite,
             trace::Altered, trace::BackwardEnd, trace::Optimizer, trace::Step, trace::StepEnd, trace::Scaler,
             trace::SetGrad, trace::Parameter, trace::Dead, trace::Holders, trace::Kept, trace::Error,
             trace::Gap, trace::Window, trace::End, trace::EscapeProbe, Overwrite>;

}  // namespace gradsan::state
