#pragma once

// Where the codes and scales of a quantised matrix lie, and how a vector of outputs decodes them.

#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

static_assert(kPanel == kTileBlocks);

/// The tiles and group scales of some panels.
template <BlockFormat kFormat>
struct Tiles {
  const std::byte* data;
  ptrdiff_t panel_bytes;
  int first_input;
  GroupScales groups;

  SHARDWISE_SHARED Tiles from_panel(int panel) const {
    Tiles rest = *this;
    rest.data += panel * panel_bytes;
    if constexpr (kFormat.has_group_scales) rest.groups.data += panel * group_stride();
    return rest;
  }
  SHARDWISE_SHARED const std::byte* tile(int input) const {
    return data + ptrdiff_t{(input - first_input) >> 6} * kFormat.tile_bytes();
  }
  SHARDWISE_SHARED const std::byte* words(int input) const {
    return tile(input) + ptrdiff_t{input & (kBlockInputs - 1)} * kPanel * kFormat.bits / 8;
  }
  SHARDWISE_SHARED const std::byte* block_scales(int input) const {
    return tile(input) + kFormat.tile_scales() +
           ptrdiff_t{kFormat.scale_bytes()} * kPanel * ((input & (kBlockInputs - 1)) / kFormat.group);
  }
  SHARDWISE_SHARED const float* group_scales(int input) const {
    return kFormat.has_group_scales ? groups.data + ptrdiff_t{groups.group_of(input)} * kPanel : nullptr;
  }
  SHARDWISE_SHARED ptrdiff_t group_stride() const { return ptrdiff_t{groups.count} * kPanel; }  // Between panels.

  /// The scales that change from span to span: the block's own, or else the groups'.
  SHARDWISE_SHARED const std::byte* span_scales(int input) const {
    return kFormat.groups() > 0 ? block_scales(input) : reinterpret_cast<const std::byte*>(group_scales(input));
  }
  SHARDWISE_SHARED ptrdiff_t span_scale_stride() const {
    return kFormat.groups() > 0 ? panel_bytes : 4 * group_stride();
  }
  static constexpr int kSpanScaleBytes = kFormat.groups() > 0 ? kFormat.scale_bytes() : 4;

  static_assert(kBlockInputs == 1 << 6);
};

template <BlockFormat kFormat>
SHARDWISE_SHARED Tiles<kFormat> tiles_of(const LinearTask& task) {
  const Matrix own = task.layer.weight.rows(task.outputs.begin, task.outputs.size());
  return {own.data, static_cast<ptrdiff_t>(kPanel * own.row_bytes()), 0, own.scales};
}

/// One place in each of some panels. The addresses are hidden from g++, which would otherwise work out every offset
/// from them ahead of a loop, and keep those on the stack.
template <int kPanels>
struct PanelPlaces {
  const std::byte* at[kPanels];

  SHARDWISE_SHARED PanelPlaces(const std::byte* first, ptrdiff_t panel_bytes) {
    for (int panel = 0; panel < kPanels; ++panel, first += panel_bytes) {
      asm("" : "+r"(first));
      at[panel] = first;
    }
  }

  /// Vector `v` of the panels' outputs, in a field of `bytes` for each output.
  SHARDWISE_SHARED const std::byte* vector(int v, int bytes) const {
    return at[v / kPanelVectors] + ptrdiff_t{v % kPanelVectors} * kLanes * bytes;
  }
};

/// A span is the inputs of one block that share all of their scales.
SHARDWISE_SHARED int span_inputs(const Matrix& matrix) {
  return min_of(blocks_of(matrix.format).group, 1 << matrix.scales.shift);
}

/// Where the `size` aligned inputs that hold `input` end, or the run if that is earlier.
SHARDWISE_SHARED int aligned_end(int input, int size, Range run) { return min_of((input | (size - 1)) + 1, run.end); }

/// Bytes from an input's tile to the one that is due `blocks` later. After a panel's last come the next task's panels.
template <BlockFormat kFormat>
SHARDWISE_SHARED ptrdiff_t bytes_ahead(const LinearTask& task, ptrdiff_t panel_bytes, int input, int blocks) {
  const ptrdiff_t ahead = ptrdiff_t{blocks} * kFormat.tile_bytes();
  const bool turns = input + blocks * kBlockInputs >= task.layer.weight.inputs;
  return turns ? ahead + (task.outputs.size() / kPanel - 1) * panel_bytes : ahead;
}

/// Prefetches as much as `inputs` take of a panel, scales included.
template <BlockFormat kFormat, int kInputs>
SHARDWISE_SHARED void prefetch_inputs(const std::byte* from) {
  constexpr int kBytes = kFormat.tile_bytes() * kInputs / kBlockInputs;
#pragma GCC unroll 17
  for (int at = 0; at < kBytes; at += kLine) __builtin_prefetch(from + at, 0, 2);
}

/// For codes that are multiplied as they arrive. Zen 5 reads a tenth faster if they go to the first-level cache.
inline constexpr int kStreamLocality = kHasTiles ? 2 : 3;

/// The same for several panels, a line of each in turn, which reads faster than a panel at a time.
template <BlockFormat kFormat, int kInputs, int kPanels>
SHARDWISE_SHARED void prefetch_panels(PanelPlaces<kPanels> places) {
  constexpr int kLines = ceil_div(kFormat.tile_bytes() * kInputs / kBlockInputs, kLine);
#pragma GCC unroll 20
  for (int i = 0; i < kLines * kPanels; ++i)
    __builtin_prefetch(places.at[i % kPanels] + ptrdiff_t{i / kPanels} * kLine, 0, kStreamLocality);
}

/// Prefetches the first panels' group scales for a later block. After a panel's last come the next task's panels.
template <int kPanels, BlockFormat kFormat>
SHARDWISE_SHARED void prefetch_groups(const LinearTask& task, const Tiles<kFormat>& tiles, int input) {
  if constexpr (kFormat.has_group_scales && kFormat.groups() == 0) {
    const int due = input + 8 * kBlockInputs;
    const int width = task.layer.weight.inputs;
    const float* next = due < width ? tiles.group_scales(due)
                                    : tiles.from_panel(task.outputs.size() / kPanel).group_scales(due - width);
#pragma GCC unroll 4
    for (int panel = 0; panel < kPanels; ++panel, next += tiles.group_stride()) {
      __builtin_prefetch(next);
      if (1 << tiles.groups.shift < kBlockInputs) __builtin_prefetch(next + kPanel);
    }
  }
}

// E2M1 values are doubled, which makes them whole numbers. A lookup by bytes adds a zero point, which avoids signs.
inline constexpr ByteTable kDoubledE2M1{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

#if defined(__AVX512F__)

inline constexpr int kE2M1Zero = 0;

/// For one of the four pairs in each lane.
SHARDWISE_SHARED Pairs doubled_e2m1(Pairs codes, int pair) {
  codes >>= 4 * pair;
  constexpr Pairs kTable{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12,
                         0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return __builtin_bit_cast(
      Pairs, _mm512_permutexvar_epi16(__builtin_bit_cast(__m512i, codes), __builtin_bit_cast(__m512i, kTable)));
}

#elif defined(__AVX2__) || defined(__aarch64__)

inline constexpr int kE2M1Zero = 12;

SHARDWISE_SHARED Pairs doubled_e2m1(Pairs codes, int pair) {
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Pairs))));
  const Pairs nibbles = (codes >> (pair % 2 * 4)) & 0x0f0f;
  const auto bytes = __builtin_bit_cast(Unsigned, look_up_bytes(kDoubledE2M1, nibbles));  // Two pairs share these.
  return __builtin_bit_cast(Pairs, pair < 2 ? bytes & 0xff : bytes >> 8);
}

#else

inline constexpr int kE2M1Zero = 0;

SHARDWISE_SHARED Pairs doubled_e2m1(Pairs codes, int pair) {
  codes >>= 4 * pair;
  const auto beyond = [low = codes & 7](int16_t edge)
                          __attribute__((always_inline)) { return (low > edge ? low : Pairs{} + edge) - edge; };
  const Pairs negative = codes << 12 >> 15;
  return (((codes & 7) + beyond(4) + 2 * beyond(6)) ^ negative) - negative;
}

#endif

/// Pair `pair` of some rows of a tile, counted from the word at `words`, as whole numbers with their zero points.
template <BlockFormat kFormat>
SHARDWISE_SHARED Pairs load_pair(const std::byte* words, int pair) {
  static_assert(kFormat.code != Code::E4M3);
  constexpr int kBits = kFormat.bits;
  constexpr int kInWord = 16 / kBits;
  const auto codes = load_bytes<Pairs>(words + ptrdiff_t{pair / kInWord} * kLine);
  if constexpr (kFormat.code == Code::E2M1) return doubled_e2m1(codes, pair % kInWord);
  return codes << (16 - kBits - pair % kInWord * kBits) >> (16 - kBits);
}

SHARDWISE_SHARED constexpr bool has_zero_points(BlockFormat format) {
  return format.has_zeros || (format.code == Code::E2M1 && kE2M1Zero != 0);
}

/// What load_pair gives for a weight of zero, by output.
template <BlockFormat kFormat>
SHARDWISE_SHARED Ints load_zero_point(const std::byte* span_scales) {
  if constexpr (kFormat.has_zeros) return load_bytes<Ints>(span_scales) << (32 - kFormat.bits) >> (32 - kFormat.bits);
  return Ints{} + (kFormat.code == Code::E2M1 ? kE2M1Zero : 0);
}

/// The same in both halves of each lane.
template <BlockFormat kFormat>
SHARDWISE_SHARED Pairs load_zero_pair(const std::byte* span_scales) {
  const Ints zero = load_zero_point<kFormat>(span_scales);
  return __builtin_bit_cast(Pairs, (zero & 0xffff) | zero << 16);
}

/// E4M3 is decoded as the float16 that has its fields, whose exponent has a bias that is larger by 8.
inline constexpr float kE4M3Unit = 0x1p8F;

/// A weight is this, times its decoded code, times its decoded scales.
SHARDWISE_SHARED constexpr float unit_of(BlockFormat format) {
  const bool has_e4m3 = format.code == Code::E4M3 || format.scale == BlockScale::E4M3;
  return (format.code == Code::E2M1 ? 0.5F : 1) * (has_e4m3 ? kE4M3Unit : 1);
}

/// The least E8M0 scale, which is subnormal in float32, counts as zero.
template <BlockFormat kFormat>
SHARDWISE_SHARED Vec load_span_scale(const std::byte* from) {
  switch (kFormat.scale) {
    case BlockScale::None:
      return as_floats(load_bytes<Ints>(from) & (kFormat.has_zeros ? -(1 << kFormat.bits) : -1));
    case BlockScale::BFloat16:
      return load(reinterpret_cast<const BFloat16*>(from));
    case BlockScale::E4M3: {
      const Shorts halves = bytes_as_shorts(from) << 7;
      return load(reinterpret_cast<const Half*>(&halves));
    }
    case BlockScale::E8M0:
      return as_floats(bytes_as_words(from) << 23);
  }
  __builtin_unreachable();
}

inline constexpr int kFp8InWord = 4;

/// Decodes the E4M3 codes in one word of some rows of a tile, input by input.
SHARDWISE_SHARED void load_fp8(const std::byte* word, Vec (&weights)[kFp8InWord]) {
  constexpr auto kFields = static_cast<int16_t>(0xbf80);
  const Pairs codes = unzip(load_bytes<Pairs>(word), std::make_integer_sequence<int, 2 * kLanes>{});
  load_halves(bytes_times_128<0>(codes) & kFields, weights[0], weights[1]);
  load_halves(bytes_times_128<1>(codes) & kFields, weights[2], weights[3]);
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
