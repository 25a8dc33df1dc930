#include <array>
#include <cstring>

#include "core/errors.hpp"
#include "quant/format.hpp"
#include "quant/four_words.hpp"

namespace shardwise {
namespace {

template <bool kZips>
SHARDWISE_SHARED void move_square(const std::byte* from, const uint32_t* sources, std::byte* to,
                                  const uint32_t* targets) {
  FourWords runs[4];
  for (size_t i = 0; i < 4; ++i) runs[i] = load_four(from + sources[i]);
  if constexpr (kZips) {
    for (size_t i = 0; i < 4; i += 2) {
      store_four(to + targets[i], zip_low(runs[i], runs[i + 1]));
      store_four(to + targets[i + 1], zip_high(runs[i], runs[i + 1]));
    }
  } else {
    transpose_four(runs);
    for (size_t i = 0; i < 4; ++i) store_four(to + targets[i], runs[i]);
  }
}

}  // namespace

TileLayout::TileLayout(WeightFormat format, Place word, Place scale) : format_(blocks_of(format)) {
  for (int row = 0; row < kTileBlocks; ++row) {
    for (int i = 0; i < format_.words(); ++i) words_[row][i] = 4 * word(format_, row, i);
    for (int i = 0; i < format_.groups(); ++i)
      scales_[row][i] = format_.tile_scales() + format_.scale_bytes() * scale(format_, row, i);
  }
  find_squares();
}

void TileLayout::find_squares() {
  constexpr int kRun = sizeof(FourWords);
  zips_ = words_[0][0] / kRun == words_[0][1] / kRun;
  const int together = zips_ ? 2 : 4;  // The runs that exchange words.
  // The first word of each run tells its partners: theirs go to the same run of the tile.
  std::array<int, size_t{kTileBlocks} * kBlockInputs / 4> firsts{};
  firsts.fill(-1);
  for (int row = 0; row < kTileBlocks; ++row) {
    for (int word = 0; word < format_.words(); word += 4) firsts[words_[row][word] / 4] = word * kTileBlocks + row;
  }
  int count = 0;
  for (int place = 0; place < std::ssize(firsts); ++place) {
    if (firsts[place] < 0) continue;
    const int row = firsts[place] % kTileBlocks;
    const int word = firsts[place] / kTileBlocks;
    const int own = count % 4;
    const int lane = own % together;
    Square& square = squares_[count++ / 4];
    square.rows[own] = row;
    square.from[own] = 4 * word;
    for (int i = 0; i < 4; ++i) {
      uint16_t& run = square.to[zips_ ? own - lane + i / 2 : i];
      if (lane == 0) run = words_[row][word + i] / kRun * kRun;
      if (words_[row][word + i] != run + 4 * (zips_ ? lane + i % 2 * 2 : lane))
        fail(ErrorKind::State, "a tile's words are neither transposed nor zipped in runs of four");
    }
  }
}

template <BlockFormat kFormat, bool kZips>
void TileLayout::pack_as(StoredRows blocks, std::byte* tiles, size_t pitch) const {
  constexpr size_t kScaleBytes = kFormat.scale_bytes();
  const auto row_bytes = static_cast<uint32_t>(blocks.stride * kFormat.bytes());
  // Local lists of offsets, which the compiler knows that no store changes.
  std::array<uint32_t, size_t{4} * kFormat.words()> sources{};
  std::array<uint32_t, size_t{4} * kFormat.words()> targets{};
  for (size_t i = 0; i < sources.size(); ++i) {
    sources[i] = squares_[i / 4].rows[i % 4] * row_bytes + squares_[i / 4].from[i % 4];
    targets[i] = squares_[i / 4].to[i % 4];
  }
  std::array<uint32_t, size_t{kTileBlocks} * kFormat.groups()> scales{};
  for (int row = 0; row < kTileBlocks; ++row) {
    for (int i = 0; i < kFormat.groups(); ++i) {
      scales[(scales_[row][i] - kFormat.tile_scales()) / kScaleBytes] =
          row * row_bytes + 4 * kFormat.words() + kScaleBytes * i;
    }
  }

  for (int row = 0; row < blocks.count; row += kTileBlocks, tiles += pitch) {
    const std::byte* from = blocks.at(row, 0);
    std::byte* to = tiles;
    for (int left = blocks.width; left > 0; --left, from += kFormat.bytes(), to += kFormat.tile_bytes()) {
#pragma GCC unroll 2
      for (size_t first = 0; first < sources.size(); first += 4)
        move_square<kZips>(from, &sources[first], to, &targets[first]);
      std::byte* scale = to + kFormat.tile_scales();
#pragma GCC unroll 8
      for (const uint32_t offset : scales) {
        std::memcpy(scale, from + offset, kScaleBytes);
        scale += kScaleBytes;
      }
    }
  }
}

void TileLayout::pack(StoredRows blocks, std::byte* tiles, size_t pitch) const {
  if (pitch == 0) pitch = size_t{1} * blocks.width * format_.tile_bytes();
  with_quantized_format(blocks.dtype.format, [&]<WeightFormat kFormat>() {
    zips_ ? pack_as<blocks_of(kFormat), true>(blocks, tiles, pitch)
          : pack_as<blocks_of(kFormat), false>(blocks, tiles, pitch);
  });
}

void TileLayout::unpack(const std::byte* tiles, int first, StoredRows blocks) const {
  const int words = format_.words();
  const int groups = format_.groups();
  const bool has_wide_scales = format_.scale_bytes() == 2;
  const ptrdiff_t tile_bytes = format_.tile_bytes();
  for (int row = first; row < first + blocks.count; ++row) {
    const std::byte* tile = tiles + row / kTileBlocks * tile_bytes * blocks.width;
    std::byte* field = blocks.at(row - first, 0);
    for (int block = 0; block < blocks.width; ++block, tile += tile_bytes) {
      for (int i = 0; i < words; ++i, field += 4) std::memcpy(field, tile + words_[row % kTileBlocks][i], 4);
      for (int i = 0; i < groups; ++i, field += has_wide_scales ? 2 : 1) {
        const std::byte* scale = tile + scales_[row % kTileBlocks][i];
        has_wide_scales ? std::memcpy(field, scale, 2) : std::memcpy(field, scale, 1);
      }
    }
  }
}

}  // namespace shardwise
