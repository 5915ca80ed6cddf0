#include "engine/record/pins.hpp"

namespace gradsan::detail::record {
namespace {

constexpr int64_t large_from = int64_t{64} << 10;
constexpr size_t most_views = 64;
constexpr size_t looks_per_op = 4;

}  // namespace

void Pins::add_view(TensorImpl& view) {
  const Storage* storage = view.storage.get();
  if (storage->bytes < large_from || 2 * view.numel * element_size(view.dtype) > storage->bytes) return;
  Views& views = views_[storage];
  if (views.tensors.size() < most_views) views.tensors.push_back(&view);
  if (!views.pinned && !std::exchange(views.queued, true)) undecided_.push_back(storage);
}

void Pins::remove(const TensorImpl& view) {
  const auto found = views_.find(view.storage.get());
  if (found == views_.end()) return;
  std::erase(found->second.tensors, &view);
  if (!found->second.tensors.empty()) return;
  if (found->second.queued) std::erase(undecided_, found->first);
  views_.erase(found);
}

/// Every reference to the storage must come from one of the views, or from a base that only they hold.
bool Pins::are_sole_holders(const Storage& storage, const Views& views) {
  int64_t expected = 0;
  for (size_t i = 0; i < views.tensors.size(); ++i) {
    ++expected;
    const Tensor& base = views.tensors[i]->base;
    const auto shares_base = [&](const TensorImpl* other) { return other->base.is_same(base); };
    if (!base.defined() || std::any_of(views.tensors.begin(), views.tensors.begin() + i, shares_base))
      continue;
    if (impl(base).references != std::count_if(views.tensors.begin(), views.tensors.end(), shares_base))
      return false;
    ++expected;
  }
  return storage.references == expected;
}

void Pins::look_at_some() {
  for (size_t look = std::min(looks_per_op, undecided_.size()); look > 0; --look) {
    next_ = (next_ + 1) % undecided_.size();
    Views& views = views_.at(undecided_[next_]);
    if (!are_sole_holders(*undecided_[next_], views)) continue;
    views.pinned = true;
    views.queued = false;
    undecided_[next_] = undecided_.back();
    undecided_.pop_back();
  }
}

List<TensorImpl*> Pins::holders(const Storage* storage) const {
  const auto found = views_.find(storage);
  const bool holds =
      found != views_.end() && found->second.pinned && are_sole_holders(*storage, found->second);
  return holds ? List<TensorImpl*>(found->second.tensors) : List<TensorImpl*>();
}

std::vector<const Storage*> Pins::pinned() const {
  std::vector<const Storage*> storages;
  for (const auto& [storage, views] : views_) {
    if (views.pinned) storages.push_back(storage);
  }
  std::sort(storages.begin(), storages.end(), [](auto* a, auto* b) { return a->trace_id < b->trace_id; });
  return storages;
}

}  // namespace gradsan::detail::record
