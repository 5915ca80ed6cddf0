// Intrusive reference counting.
#pragma once

#include <atomic>
#include <utility>

#include "engine/core/pool.hpp"

namespace gradsan::detail {

struct Counted : Pooled {
  void retain() const { references.fetch_add(1, std::memory_order_relaxed); }
  /// True if this was the last reference. A sole owner needs no locked instruction.
  bool release() const { return is_unique() || references.fetch_sub(1, std::memory_order_acq_rel) == 1; }
  bool is_unique() const { return references.load(std::memory_order_acquire) == 1; }

  mutable std::atomic<std::int32_t> references{1};
};

/// Owns one reference to a Counted, and calls `destroy(T*)` after the last.
template <class T>
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : Ref(share(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.leak()) {}
  template <class Derived>
  Ref(Ref<Derived> other) : object_(other.leak()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ != nullptr && object_->release()) destroy(object_);
  }

  template <class... Arguments>
  static Ref make(Arguments&&... arguments) {
    return Ref(new T(std::forward<Arguments>(arguments)...));
  }
  static Ref share(T* object) {
    if (object != nullptr) object->retain();
    return Ref(object);
  }

  T* get() const { return object_; }
  T* operator->() const { return object_; }
  T& operator*() const { return *object_; }
  explicit operator bool() const { return object_ != nullptr; }
  T* leak() { return std::exchange(object_, nullptr); }

 private:
  explicit Ref(T* object) : object_(object) {}
  T* object_ = nullptr;
};

}  // namespace gradsan::detail
