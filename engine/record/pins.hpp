// Finds large storages that only views keep alive, for the `holders` event.
#pragma once

#include <unordered_map>

#include "engine/core/tensor_impl.hpp"

namespace gradsan::detail::record {

/// Letting go of a handle is no event while views hold the tensor, so the storages with a small view are
/// looked at a few at a time, as the program goes on.
class Pins {
 public:
  void add_view(TensorImpl& view);
  void remove(const TensorImpl& view);
  void look_at_some();

  /// The views of a storage that was seen to have no other holder; else empty.
  List<TensorImpl*> holders(const Storage* storage) const;
  std::vector<const Storage*> pinned() const;
  bool empty() const { return views_.empty(); }

 private:
  struct Views {
    std::vector<TensorImpl*> tensors;
    bool pinned = false;
    bool queued = false;
  };
  static bool are_sole_holders(const Storage& storage, const Views& views);

  std::unordered_map<const Storage*, Views> views_;
  std::vector<const Storage*> undecided_;
  size_t next_ = 0;
};

}  // namespace gradsan::detail::record
