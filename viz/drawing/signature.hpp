// Hashes that say which items draw alike. They are the same on every machine, and so is the folding.
#pragma once

#include <cstdint>
#include <string_view>

namespace gradsan::viz {

inline std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15 + 1;
  return hash ^ (hash >> 29U);
}

inline std::uint64_t mix(std::uint64_t hash, std::string_view text) {
  for (const char byte : text) hash = mix(hash, static_cast<unsigned char>(byte));
  return mix(hash, text.size());
}

}  // namespace gradsan::viz
