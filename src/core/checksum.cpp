#include "core/checksum.hpp"

#include <array>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardwise {
namespace {

/// Row k advances a sum over a byte that k zero bytes follow.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t sum = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) sum = sum >> 1 ^ (sum & 1) * 0x82f63b78;
      table[byte] = sum;
    }
  }
  return tables;
}();

uint64_t word_at(const std::byte* data) {
  uint64_t word = 0;
  std::memcpy(&word, data, sizeof(word));
  return word;
}

uint32_t finish(uint32_t sum, std::span<const std::byte> rest) {
  for (; rest.size() >= 8; rest = rest.subspan(8)) {
    const uint64_t word = word_at(rest.data()) ^ sum;
    sum = 0;
    for (int byte = 0; byte < 8; ++byte) sum ^= kTables[7 - byte][word >> 8 * byte & 0xff];
  }
  for (const std::byte byte : rest) sum = sum >> 8 ^ kTables[0][(sum ^ static_cast<uint32_t>(byte)) & 0xff];
  return ~sum;
}

#ifdef __x86_64__
/// The instruction takes three cycles, and can start one every cycle.
template <int kBlocks>
__attribute__((target("sse4.2"))) void sum_together(const std::byte* data, size_t block_bytes, uint32_t* sums) {
  uint64_t running[kBlocks];
  for (uint64_t& sum : running) sum = UINT32_MAX;
  size_t done = 0;
  for (; done + 8 <= block_bytes; done += 8) {
    for (int i = 0; i < kBlocks; ++i) running[i] = _mm_crc32_u64(running[i], word_at(data + i * block_bytes + done));
  }
  for (int i = 0; i < kBlocks; ++i) sums[i] = finish(running[i], {data + i * block_bytes + done, block_bytes - done});
}
#endif

}  // namespace

uint32_t portable_checksum(std::span<const std::byte> bytes) { return finish(UINT32_MAX, bytes); }

void checksum_blocks(const std::byte* data, size_t block_bytes, std::span<uint32_t> sums) {
  size_t block = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    for (; block + 4 <= sums.size(); block += 4) sum_together<4>(data + block * block_bytes, block_bytes, &sums[block]);
    for (; block < sums.size(); ++block) sum_together<1>(data + block * block_bytes, block_bytes, &sums[block]);
  }
#endif
  for (; block < sums.size(); ++block) sums[block] = portable_checksum({data + block * block_bytes, block_bytes});
}

}  // namespace shardwise
