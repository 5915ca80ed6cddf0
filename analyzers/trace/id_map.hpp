// A map for ids that are handed out in order and mostly die young.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "analyzers/trace/events.hpp"
#include "analyzers/trace/pool.hpp"

namespace gradsan::trace {

// Pages of consecutive ids, each made on first use. Neighbouring ids share a cache line, which a hash table
// would not give.
template <class Page, unsigned bits>
class PageDirectory {
 public:
  Page* find(Id id) const {
    const Id number = id >> bits;
    if (number < near_.size()) return near_[number].get();
    if (number < near_limit) return nullptr;
    const auto found = far_.find(number);
    return found == far_.end() ? nullptr : found->second.get();
  }

  std::unique_ptr<Page>& slot(Id id) {
    const Id number = id >> bits;
    if (number >= near_limit) return far_[number];
    if (number >= near_.size()) near_.resize(number + 1);
    return near_[number];
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto& page : near_) {
      if (page) visit(*page);
    }
    for (const auto& [number, page] : far_) {
      if (page) visit(*page);
    }
  }

 private:
  static constexpr Id near_limit = Id{1} << 20;
  std::vector<std::unique_ptr<Page>> near_;
  std::unordered_map<Id, std::unique_ptr<Page>> far_;
};

// One bit for each id ever added.
class IdSet {
 public:
  bool contains(Id id) const {
    const Page* page = pages_.find(id);
    return page != nullptr && (((*page)[(id >> 6) % words] >> (id % 64)) & 1U) != 0;
  }

  void insert(Id id) {
    auto& page = pages_.slot(id);
    if (!page) page = std::make_unique<Page>();
    (*page)[(id >> 6) % words] |= std::uint64_t{1} << (id % 64);
  }

 private:
  static constexpr std::size_t words = 64;
  using Page = std::array<std::uint64_t, words>;
  PageDirectory<Page, 12> pages_;
};

// Values keep their address until they are erased. Memory follows the number of live entries.
template <class T>
class IdMap {
 public:
  T* find(Id id) const {
    const Page* page = pages_.find(id);
    return page == nullptr ? nullptr : page->values[id % page_size];
  }

  T& operator[](Id id) {
    if (T* value = find(id)) return *value;
    return insert(id);
  }

  void erase(Id id) {
    Page* page = pages_.find(id);
    if (page == nullptr) return;
    T* value = std::exchange(page->values[id % page_size], nullptr);
    if (value == nullptr) return;
    std::destroy_at(value);
    std::construct_at(value);
    unused_.push_back(value);
    if (--page->count == 0) spare_ = std::move(pages_.slot(id));
  }

  template <class Visit>
  void for_each(Visit visit) const {
    pages_.for_each([&](const Page& page) {
      for (T* value : page.values) {
        if (value != nullptr) visit(*value);
      }
    });
  }

 private:
  static constexpr std::size_t page_size = 64;
  struct Page {
    std::array<T*, page_size> values{};
    std::size_t count = 0;
  };

  T& insert(Id id) {
    auto& page = pages_.slot(id);
    if (!page) page = spare_ ? std::move(spare_) : std::make_unique<Page>();
    T* value = nullptr;
    if (unused_.empty()) {
      value = pool_.make();
    } else {
      value = unused_.back();
      unused_.pop_back();
    }
    ++page->count;
    page->values[id % page_size] = value;
    return *value;
  }

  PageDirectory<Page, 6> pages_;
  std::unique_ptr<Page> spare_;
  Pool<T> pool_;
  std::vector<T*> unused_;
};

}  // namespace gradsan::trace
