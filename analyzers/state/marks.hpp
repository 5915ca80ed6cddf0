// Sets of marks. A loop makes the same few sets in every step, so each is stored once and named by a number.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

namespace gradsan::state {

// Says that a value depends on what passed a place.
struct Mark {
  enum class Age : std::uint8_t {
    current,   // it passed in this epoch
    declared,  // it did, and has been declared a constant or stored as state since
    earlier,   // it passed in an earlier epoch
  };
  std::uint32_t place = 0;
  Age age = Age::current;

  auto operator<=>(const Mark&) const = default;
};

class MarkSets {
 public:
  using Set = std::uint32_t;  // 0 is the empty set

  MarkSets() { intern({}); }

  std::span<const Mark> operator[](Set set) const { return *sets_[set]; }
  Set single(Mark mark);

  Set unite(Set a, Set b) {
    if (a == b || b == 0) return a;
    return a == 0 ? b : unite_distinct(a, b);
  }

  // Replaces each mark by `change(mark)`, or drops it. Equal values of `key` must mean equal changes.
  template <class Change>
  Set transform(Set set, std::uint8_t key, Change change) {
    if (set == 0) return 0;
    const auto [known, is_new] = transformed_.try_emplace(std::uint64_t{set} << 8U | key);
    if (!is_new) return known->second;
    std::vector<Mark> result;
    for (const Mark mark : (*this)[set]) {
      if (const std::optional<Mark> changed = change(mark)) result.push_back(*changed);
    }
    return known->second = intern(std::move(result));
  }

 private:
  Set intern(std::vector<Mark> marks);
  Set unite_distinct(Set a, Set b);

  std::map<std::vector<Mark>, Set> numbers_;
  std::vector<const std::vector<Mark>*> sets_;
  std::vector<Set> singles_;  // by place, for current marks
  std::unordered_map<std::uint64_t, Set> unions_;
  std::unordered_map<std::uint64_t, Set> transformed_;
};

}  // namespace gradsan::state
