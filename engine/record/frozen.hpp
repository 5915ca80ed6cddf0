// The bytes that a storage held at some moment. They are copied only when the storage is about to change
// while somebody still wants them, and taken over when it dies.
#pragma once

#include "engine/core/tensor_impl.hpp"

namespace gradsan::detail {

struct Frozen : Counted {
  /// Bytes `begin` to `end` of `storage` as they are now.
  static Ref<Frozen> of(Storage& storage, int64_t begin, int64_t end);
  /// Before the storage changes: copies from `contents`, which are its bytes so far. Null says that the
  /// storage is dying, and its block is there for the taking.
  static void detach(Storage& storage, const std::byte* contents);

  /// The byte at `offset` of the storage.
  const std::byte* at(int64_t offset) const {
    return live != nullptr ? live->block.data() + offset : copy.data() + (offset - copy_begin);
  }

  /// False if the storage shrank out of the recorder's sight.
  bool is_intact() const { return live != nullptr ? end <= live->bytes : copy.data() != nullptr; }

  Storage* live = nullptr;  ///< Null once the storage has changed or died.
  TraceId storage_id = 0;
  int64_t begin = 0, end = 0;  ///< Spans all that was asked for.
  Block copy;
  int64_t copy_begin = 0;

  /// The range that was last written to the values file, so that unchanged bytes are written once.
  int64_t filed_begin = 0, filed_end = 0, filed_position = 0;
};

}  // namespace gradsan::detail
