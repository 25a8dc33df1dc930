#include <algorithm>
#include <random>

#include "cuda/gemm/tile_packing.hpp"
#include "quant/four_words.hpp"
#include "support.hpp"

namespace shardwise {
namespace {

constexpr TileLayout::Place kByLane = [](BlockFormat, int row, int index) { return index * kTileBlocks + row; };

std::vector<std::byte> random_bytes(size_t count) {
  std::vector<std::byte> bytes(count);
  std::ranges::generate(bytes, [engine = std::mt19937(count)]() mutable { return static_cast<std::byte>(engine()); });
  return bytes;
}

void expect_fields_in_their_places(WeightFormat format, TileLayout::Place word, TileLayout::Place scale, int gap) {
  constexpr int kRows = 2 * kTileBlocks;
  constexpr int kWidth = 3;
  const BlockFormat own = blocks_of(format);
  std::vector<std::byte> source = random_bytes(size_t{kRows} * (kWidth + 1) * own.bytes());
  const StoredRows blocks = block_rows(source.data(), format, kRows, kWidth + 1).columns(1, kWidth);
  const size_t pitch = kWidth * own.tile_bytes() + gap;
  std::vector<std::byte> expected(2 * pitch);
  for (int row = 0; row < kRows; ++row) {
    for (int block = 0; block < kWidth; ++block) {
      std::byte* tile = &expected[row / kTileBlocks * pitch + size_t{1} * block * own.tile_bytes()];
      const std::byte* field = blocks.at(row, block);
      for (int i = 0; i < own.words(); ++i, field += 4)
        std::copy_n(field, 4, tile + ptrdiff_t{4} * word(own, row % kTileBlocks, i));
      const ptrdiff_t bytes = own.scale_bytes();
      for (int i = 0; i < own.groups(); ++i, field += bytes)
        std::copy_n(field, bytes, tile + own.tile_scales() + bytes * scale(own, row % kTileBlocks, i));
    }
  }
  std::vector<std::byte> tiles(expected.size());
  TileLayout(format, word, scale).pack(blocks, tiles.data(), gap > 0 ? pitch : 0);
  EXPECT_EQ(tiles, expected) << name_of(format);
}

TEST(TileLayout, PacksEachFieldWhereTheBackEndWantsIt) {
  for (const WeightFormat format : kWeightFormats) {
    if (format == WeightFormat::Dense) continue;
    for (const int gap : {0, 48}) {
      expect_fields_in_their_places(format, kByLane, kByLane, gap);
      expect_fields_in_their_places(format, cuda::place_of_word, cuda::place_of_scale, gap);
    }
  }
}

TEST(TileLayout, AGpuLaneHasItsOwnPairOfEachEightFourBitInputs) {
  constexpr WeightFormat kFormat = WeightFormat::AffineInt4;
  constexpr BlockFormat kBlocks = blocks_of(kFormat);
  std::vector<std::byte> source = random_bytes(kBlocks.tile_bytes());
  const StoredRows blocks = block_rows(source.data(), kFormat, kTileBlocks, 1);
  std::vector<std::byte> tile(source.size());
  cuda::pack_tiles(blocks, tile.data());
  const auto pair_of = [](const std::byte* words, ptrdiff_t word, int pair) {
    uint32_t bits = 0;
    std::memcpy(&bits, words + 4 * word, sizeof(bits));
    return bits >> 4 * pair & 0x000f000f;
  };
  for (int row = 0; row < kTileBlocks; ++row) {
    for (int eight = 0; eight < 8; ++eight) {
      for (int t = 0; t < 4; ++t) {
        EXPECT_EQ(pair_of(tile.data(), cuda::place_of_word(kBlocks, row, eight / 4 * 4 + t), eight % 4),
                  pair_of(blocks.at(row, 0), eight, t));
      }
    }
  }
  constexpr int kFirst = 3;
  std::vector<std::byte> back(size_t{kTileBlocks - kFirst} * kBlocks.bytes());
  cuda::unpack_tiles(tile.data(), kFirst, block_rows(back.data(), kFormat, kTileBlocks - kFirst, 1));
  EXPECT_TRUE(std::equal(back.begin(), back.end(), blocks.at(kFirst, 0)));
}

TEST(TileLayout, RefusesPlacesThatItCannotPack) {
  constexpr TileLayout::Place kByRow = [](BlockFormat format, int row, int i) { return row * format.words() + i; };
  EXPECT_THROW(TileLayout(WeightFormat::Int4, kByRow, kByLane), Error);
}

TEST(TransposeWords, TakesRaggedSizes) {
  for (const int rows : {1, 4, 7}) {
    for (const int columns : {3, 16, 22}) {
      const std::vector<std::byte> from = random_bytes(size_t{4} * rows * columns);
      std::vector<std::byte> to(from.size());
      transpose_words(from.data(), ptrdiff_t{4} * rows, rows, columns, to.data(), ptrdiff_t{4} * columns);
      for (int i = 0; i < std::ssize(to); ++i)
        ASSERT_EQ(to[i], from[4 * (i / 4 % columns * rows + i / 4 / columns) + i % 4]) << rows << " x " << columns;
    }
  }
}

}  // namespace
}  // namespace shardwise
