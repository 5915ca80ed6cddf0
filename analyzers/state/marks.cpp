#include "analyzers/state/marks.hpp"

#include <algorithm>

namespace gradsan::state {

MarkSets::Set MarkSets::intern(std::vector<Mark> marks) {
  std::ranges::sort(marks);
  marks.erase(std::unique(marks.begin(), marks.end()), marks.end());
  const auto [entry, is_new] = numbers_.try_emplace(std::move(marks), static_cast<Set>(sets_.size()));
  if (is_new) sets_.push_back(&entry->first);
  return entry->second;
}

MarkSets::Set MarkSets::single(Mark mark) {
  if (mark.age != Mark::Age::current) return intern({mark});
  if (mark.place >= singles_.size()) singles_.resize(mark.place + 1);
  if (singles_[mark.place] == 0) singles_[mark.place] = intern({mark});
  return singles_[mark.place];
}

MarkSets::Set MarkSets::unite_distinct(Set a, Set b) {
  const auto [known, is_new] = unions_.try_emplace(std::uint64_t{std::min(a, b)} << 32U | std::max(a, b));
  if (!is_new) return known->second;
  std::vector<Mark> both = *sets_[a];
  both.insert(both.end(), sets_[b]->begin(), sets_[b]->end());
  return known->second = intern(std::move(both));
}

}  // namespace gradsan::state
