#include "engine/record/frozen.hpp"

#include <cstring>

namespace gradsan::detail {

void destroy(Frozen* frozen) { delete frozen; }

Ref<Frozen> Frozen::of(Storage& storage, int64_t begin, int64_t end) {
  if (!storage.frozen) {
    storage.frozen = Ref<Frozen>::make();
    storage.frozen->live = &storage;
    storage.frozen->storage_id = storage.trace_id;
  }
  Frozen& frozen = *storage.frozen;
  const bool is_first = frozen.is_unique() || frozen.begin == frozen.end;
  if (is_first || begin < end) {
    frozen.begin = is_first ? begin : std::min(frozen.begin, begin);
    frozen.end = is_first ? end : std::max(frozen.end, end);
  }
  return storage.frozen;
}

void Frozen::detach(Storage& storage, const std::byte* contents) {
  const Ref<Frozen> frozen = std::move(storage.frozen);
  frozen->live = nullptr;
  if (frozen->is_unique() || frozen->end > storage.bytes) return;
  const int64_t size = frozen->end - frozen->begin;
  if (contents == nullptr && 2 * size >= storage.bytes) {
    frozen->copy = std::move(storage.block);
    return;
  }
  frozen->copy = Block(size);
  frozen->copy_begin = frozen->begin;
  if (size > 0)
    std::memcpy(frozen->copy.data(), (contents != nullptr ? contents : storage.block.data()) + frozen->begin,
                size);
}

}  // namespace gradsan::detail
