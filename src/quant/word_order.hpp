#pragma once

#include <cstdint>

namespace shardwise {

/// Exchanges the bits under `mask` with those `distance` places higher.
template <class Word>
constexpr Word swap_bits(Word word, uint32_t mask, int distance) {
  const Word differing = (word ^ (word >> distance)) & mask;
  return word ^ differing ^ (differing << distance);
}

/// A word of a block, from one whose codes lie in the order of their inputs, lowest bits first. It may be a vector.
template <int kBits, class Word>
constexpr Word in_block_order(Word word) {
  return swap_bits(kBits == 4 ? swap_bits(word, 0x00f000f0, 4) : word, 0x0000ff00, 8);
}

static_assert(in_block_order<4>(0x76543210U) == 0x75316420 && in_block_order<8>(0x03020100U) == 0x03010200);

}  // namespace shardwise
