// A vector that keeps its first N elements inline.
#pragma once

#include <new>
#include <utility>

#include "engine/core/pool.hpp"
#include "gradsan/types.hpp"

namespace gradsan::detail {

template <class T, std::size_t N>
class Small {
 public:
  Small() {}  // Not defaulted, which would zero the inline bytes under value initialisation.
  explicit Small(std::size_t count, const T& value = T()) { resize(count, value); }
  Small(List<T> items) { append(items); }
  Small(std::initializer_list<T> items) { append(items); }
  Small(const Small& other) { append(other); }
  Small(Small&& other) noexcept { take(other); }
  Small& operator=(Small other) noexcept {
    reset();
    take(other);
    return *this;
  }
  ~Small() { reset(); }

  T* data() { return data_; }
  const T* data() const { return data_; }
  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](std::size_t i) { return data_[i]; }
  const T& operator[](std::size_t i) const { return data_[i]; }
  T& back() { return data_[size_ - 1]; }
  const T& back() const { return data_[size_ - 1]; }

  void reserve(std::size_t count) {
    if (count > capacity_) grow(count);
  }
  T& push_back(T value) {
    reserve(size_ + 1);
    return *::new (data_ + size_++) T(std::move(value));
  }
  void pop_back() { data_[--size_].~T(); }
  /// `items` must lie outside this vector.
  void append(List<T> items) {
    reserve(size_ + items.size());
    T* place = end();
    for (const T& item : items) ::new (place++) T(item);
    size_ += items.size();
  }
  void resize(std::size_t count, const T& value = T()) {
    reserve(count);
    while (size_ > count) pop_back();
    for (; size_ < count; ++size_) ::new (data_ + size_) T(value);
  }
  void insert(std::size_t position, T value) {
    push_back(std::move(value));
    for (std::size_t i = size_ - 1; i > position; --i) std::swap(data_[i], data_[i - 1]);
  }
  void erase(std::size_t position) {
    for (std::size_t i = position; i + 1 < size_; ++i) data_[i] = std::move(data_[i + 1]);
    pop_back();
  }
  void clear() {
    for (T& item : *this) item.~T();
    size_ = 0;
  }

 private:
  T* local() { return reinterpret_cast<T*>(local_); }
  void reset() {
    clear();
    if (data_ != local()) Pool::release(data_, capacity_ * sizeof(T));
    data_ = local();
    capacity_ = N;
  }
  void take(Small& other) {
    if (other.data_ == other.local()) {
      for (std::uint32_t i = 0; i < other.size_; ++i) ::new (data_ + i) T(std::move(other.data_[i]));
      size_ = other.size_;
      other.clear();
    } else {
      data_ = std::exchange(other.data_, other.local());
      capacity_ = std::exchange(other.capacity_, N);
      size_ = std::exchange(other.size_, 0);
    }
  }
  [[gnu::noinline]] void grow(std::size_t needed) {
    const std::size_t capacity = std::max<std::size_t>(needed, 2 * capacity_);
    T* larger = static_cast<T*>(Pool::allocate(capacity * sizeof(T)));
    const std::uint32_t count = size_;
    for (std::uint32_t i = 0; i < count; ++i) ::new (larger + i) T(std::move(data_[i]));
    reset();
    data_ = larger;
    size_ = count;
    capacity_ = capacity;
  }

  T* data_ = local();
  std::uint32_t size_ = 0;
  std::uint32_t capacity_ = N;
  alignas(T) unsigned char local_[N * sizeof(T)];
};

}  // namespace gradsan::detail
