#include "core/checksum.hpp"

#include "support.hpp"

namespace shardwise {
namespace {

TEST(Checksum, IsCrc32c) { EXPECT_EQ(checksum("123456789"), 0xe3069283); }

TEST(Checksum, BlocksOfAnySizeAndCountGetThePortableSum) {
  std::vector<std::byte> data(1000);
  for (size_t index = 0; index < data.size(); ++index) data[index] = static_cast<std::byte>(index * index >> 3);
  for (size_t bytes = 1; bytes < 100; ++bytes) {
    std::vector<uint32_t> sums(1 + bytes % 9);
    checksum_blocks(data.data() + 1, bytes, sums);
    for (size_t block = 0; block < sums.size(); ++block) {
      EXPECT_EQ(sums[block], portable_checksum(std::span(data).subspan(1 + block * bytes, bytes))) << bytes;
    }
  }
}

}  // namespace
}  // namespace shardwise
