// What the engine knows about the calling thread.
#pragma once

#include "gradsan/types.hpp"

namespace gradsan::detail {

struct ThreadState {
  bool grad_enabled = true;
  bool inference = false;
  bool in_kernel = false;  ///< Inside a primitive's forward, where ops are neither tracked nor recorded.
  const CallSite* site = nullptr;  ///< The user's line that led here.
  std::string_view op;             ///< The op that error messages name.
};

inline thread_local constinit ThreadState thread_state;

/// Sets a variable until the end of the scope.
template <class T>
class Override {
 public:
  Override(T& variable, std::type_identity_t<T> value) : variable_(variable), previous_(variable) {
    variable = value;
  }
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { variable_ = previous_; }

 private:
  T& variable_;
  T previous_;
};

/// Opens a public function. The outermost one wins, so ops that it calls are blamed on the user's line.
class Entry {
 public:
  Entry(std::string_view op, CallSite where) : where_(where), outermost_(thread_state.site == nullptr) {
    if (outermost_) {
      thread_state.site = &where_;
      thread_state.op = op;
    }
  }
  Entry(const Entry&) = delete;
  Entry& operator=(const Entry&) = delete;
  ~Entry() {
    if (outermost_) thread_state.site = nullptr;
  }

 private:
  CallSite where_;
  bool outermost_;
};

/// Hands control back to the user's code: a hook, a custom function, the body of a transform.
class UserCode {
  Override<const CallSite*> site_{thread_state.site, nullptr};
  Override<std::string_view> op_{thread_state.op, {}};
};

inline CallSite current_site() { return thread_state.site != nullptr ? *thread_state.site : CallSite(); }

}  // namespace gradsan::detail
