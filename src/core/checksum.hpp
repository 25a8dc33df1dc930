#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace shardwise {

/// The CRC-32C of each of `sums.size()` blocks that follow each other from `data` on.
void checksum_blocks(const std::byte* data, size_t block_bytes, std::span<uint32_t> sums);

/// The same for one block, without the processor's instruction.
uint32_t portable_checksum(std::span<const std::byte> bytes);

inline uint32_t checksum(std::string_view text) { return portable_checksum(std::as_bytes(std::span(text))); }

/// Tells whether processes of one build hold the same values. Nothing that is stored may depend on it.
class Digest {
 public:
  template <class... Parts>
  Digest& add(const Parts&... parts) {
    (add_one(parts), ...);
    return *this;
  }

  uint64_t value() const { return value_; }

 private:
  template <class T>
    requires std::is_scalar_v<T>
  void add_one(const T& scalar) {
    add_one(std::span(&scalar, 1));
  }

  template <std::ranges::contiguous_range Values>
  void add_one(const Values& values) {
    const auto bytes = std::as_bytes(std::span(values));
    const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    value_ = (value_ << 7 | value_ >> 57) * 0x9e3779b97f4a7c15ULL + std::hash<std::string_view>{}(text);
  }

  uint64_t value_ = 0;
};

}  // namespace shardwise
