#pragma once

// Products of whole-number codes and ByteInputs, four of each in a lane. Codes become unsigned by an offset, which
// joins their zero point. A span's sum is exact, and starts at minus that zero point times the sum of its inputs.
//
// Without VNNI a lane has two sums of 16 bits, for the even inputs and the odd ones. They may wrap around on their way,
// and hold the result for up to 32 inputs and 4-bit codes.

#include "cpu/kernels/quantized.hpp"
#include "cpu/kernels/scan.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

using Quads = uint8_t __attribute__((vector_size(4 * kLanes)));

#ifdef __AVX512VNNI__
inline constexpr bool kSumsQuads = true;
#else
inline constexpr bool kSumsQuads = false;
#endif

SHARDWISE_SHARED constexpr int code_offset(BlockFormat format) {
  return format.code == Code::E2M1 ? 12 : 1 << (format.bits - 1);
}

SHARDWISE_SHARED Ints join_pairs(Pairs a, Pairs b) {
  Ints sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "vm"(b));
  return sums;
}

SHARDWISE_SHARED void accumulate_quads(Ints& sum, Quads codes, Ints inputs) {
  if constexpr (kSumsQuads) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
  } else {
    Ints products;
    asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(codes), "v"(inputs));
  }
}

/// Writes the bytes of kLanes inputs in the order of the codes in a word, and returns them as numbers.
template <int kBits, int... kLane>
SHARDWISE_SHARED Ints store_bytes(Vec scaled, std::byte* to, std::integer_sequence<int, kLane...>) {
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  constexpr int kOrder[2][8] = {{0, 4, 1, 5, 2, 6, 3, 7}, {0, 2, 1, 3, 4, 6, 5, 7}};
  const Ints whole = __builtin_bit_cast(Ints, scaled + kRounder) << 24 >> 24;
  const auto all = __builtin_bit_cast(
      Quads, __builtin_shufflevector(whole, whole, (kLane / 8 * 8 + kOrder[kBits / 8][kLane % 8])...));
#ifdef __AVX512F__
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xffff, __builtin_bit_cast(__m512i, all));
#else
  const auto lanes = __builtin_bit_cast(__m256i, all);
  const __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  const __m128i bytes = _mm_packs_epi16(shorts, shorts);
#endif
  std::memcpy(to, &bytes, kLanes);
  return whole;
}

/// `count` values, and zeros up to the end of their span.
template <int kBits>
SHARDWISE_SHARED ByteSpan make_byte_span(const float* values, int count, int span, std::byte* to) {
  constexpr float kLeast = 0x1p-80F;  // Keeps the scale and its inverse in range.
  const float scale = max_of(largest_size(values, count), kLeast) / INT8_MAX;
  const float inverse = 1 / scale;
  Ints sum{};
  for (int i = 0; i < span; i += kLanes)
    sum += store_bytes<kBits>(i < count ? load(values + i) * inverse : Vec{}, to + i,
                              std::make_integer_sequence<int, kLanes>{});
  const Vec sums = __builtin_convertvector(sum, Vec);
  const Ints is_odd = __builtin_convertvector(lane_numbers(), Ints) & 1;
  return {scale,
          {static_cast<int16_t>(-sum_lanes(is_odd != 0 ? Vec{} : sums)),
           static_cast<int16_t>(-sum_lanes(is_odd != 0 ? sums : Vec{}))}};
}

inline void make_bytes(const float* values, const Matrix& matrix, std::byte* row, ptrdiff_t chunk_stride) {
  const BlockFormat format = blocks_of(matrix.format);
  const int span = ByteInputs::span_of(matrix);
  for (int first = 0; first < round_up(matrix.inputs, kBlockInputs); first += span) {
    std::byte* chunk = row + first / ByteInputs::kChunk * chunk_stride;
    const int at = first % ByteInputs::kChunk;
    const int count = min_of(span, matrix.inputs - first);
    prefetch_pass(values, {first, first + span}, {0, matrix.inputs});
    for (int i = 0; at == 0 && i < ByteInputs::kChunkBytes; i += kLine) __builtin_prefetch(chunk + chunk_stride + i, 1);
    ByteSpan header = format.bits == 4 ? make_byte_span<4>(values + first, count, span, chunk + at)
                                       : make_byte_span<8>(values + first, count, span, chunk + at);
    header.scale *= unit_of(format);
    if (!format.has_zeros) {  // Then the header has the start of the sum itself.
      const int offset = code_offset(format);
      const int32_t whole = offset * (header.negated_sums[0] + header.negated_sums[1]);
      for (int16_t& half : header.negated_sums) half = static_cast<int16_t>(half * offset);
      if (kSumsQuads) std::memcpy(header.negated_sums, &whole, sizeof(whole));
    }
    std::memcpy(chunk + ByteInputs::span_at(at), &header, sizeof(header));
  }
}

/// The unsigned codes in one word of some rows of a tile.
template <BlockFormat kFormat>
SHARDWISE_SHARED void load_quads(const std::byte* word, Quads (&quads)[8 / kFormat.bits]) {
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Quads))));
  constexpr uint16_t kSigns = kFormat.code == Code::E2M1 ? 0 : kFormat.bits == 4 ? 0x8888 : 0x8080;
  const Unsigned codes = load_bytes<Unsigned>(word) ^ kSigns;
  if constexpr (kFormat.bits == 8) {
    quads[0] = __builtin_bit_cast(Quads, codes);
  } else {
    quads[0] = __builtin_bit_cast(Quads, codes & 0x0f0f);
    quads[1] = __builtin_bit_cast(Quads, codes >> 4 & 0x0f0f);
  }
  if constexpr (kFormat.code == Code::E2M1) {
    for (Quads& quad : quads)
      quad = __builtin_bit_cast(Quads, look_up_bytes(kDoubledE2M1, __builtin_bit_cast(Pairs, quad)));
  }
}

/// Where a span's sums start. `zeros` has each output's whole zero point in both halves of its lane.
template <bool kHasZeros>
SHARDWISE_SHARED Ints start_of_span(const std::byte* header, Pairs zeros) {
  const Ints negated = Ints{} + load_bytes<int32_t>(header + offsetof(ByteSpan, negated_sums));
  if constexpr (!kHasZeros) return negated;
  const auto halves = __builtin_bit_cast(Pairs, negated);
  return kSumsQuads ? join_pairs(zeros, halves) : __builtin_bit_cast(Ints, zeros * halves);
}

template <BlockFormat kFormat>
SHARDWISE_SHARED Pairs load_byte_zeros(const std::byte* span_scales) {
  if constexpr (kFormat.has_zeros) return load_zero_pair<kFormat>(span_scales) + int16_t{code_offset(kFormat)};
  return Pairs{};
}

SHARDWISE_SHARED void finish_span(Ints sum, Vec scale, const std::byte* header, float* total) {
  if constexpr (!kSumsQuads) sum = join_pairs(__builtin_bit_cast(Pairs, sum), Pairs{} + 1);
  store(total, fma(__builtin_convertvector(sum, Vec), scale * load_bytes<float>(header), load(total)));
}

SHARDWISE_SHARED Ints splat_quad(const std::byte* x, ptrdiff_t row, ptrdiff_t quad) {
  return Ints{} + load_bytes<int32_t>(x + row * ByteInputs::kChunkBytes + 4 * quad);
}

/// Adds one span of one panel, for few rows, with codes that are decoded in registers.
template <BlockFormat kFormat, int kRows, int kSpan>
SHARDWISE_SHARED void add_byte_span(const std::byte* words, const std::byte* scales, const std::byte* x,
                                    const std::byte* headers, float* sums) {
  constexpr int kScaleBytes = Tiles<kFormat>::kSpanScaleBytes;
  Ints sum[kRows][kPanelVectors];
#pragma GCC unroll 8
  for (int i = 0; i < kRows * kPanelVectors; ++i) {
    sum[i / kPanelVectors][i % kPanelVectors] =
        start_of_span<kFormat.has_zeros>(headers + i / kPanelVectors * ByteInputs::kChunkBytes,
                                         load_byte_zeros<kFormat>(scales + i % kPanelVectors * kLanes * kScaleBytes));
  }
#pragma GCC unroll 4
  for (int word = 0; word < kSpan / 8; ++word) {
#pragma GCC unroll 2
    for (int v = 0; v < kPanelVectors; ++v) {
      Quads quads[2];
      load_quads<kFormat>(words + word * kLine + v * sizeof(Quads), quads);
#pragma GCC unroll 8
      for (int i = 0; i < 2 * kRows; ++i)
        accumulate_quads(sum[i / 2][v], quads[i % 2], splat_quad(x, i / 2, 2 * word + i % 2));
    }
  }
#pragma GCC unroll 2
  for (int v = 0; v < kPanelVectors; ++v) {
    const Vec scale = load_span_scale<kFormat>(scales + v * kLanes * kScaleBytes);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row)
      finish_span(sum[row][v], scale, headers + row * ByteInputs::kChunkBytes, sums + row * kTaskOutputs + v * kLanes);
  }
}

/// Xeons with AMX need a long way to reach their bandwidth, and Zen 3 a short one.
inline constexpr int kBlocksAhead = kHasTiles ? 16 : kLanes == 16 ? 4 : 1;

/// One pass over the task's 4-bit codes. Its panels are multiplied a tile at a time, but prefetched line by line in
/// turn, which reads a tenth faster.
template <BlockFormat kFormat, int kRows>
void stream_byte_codes(const LinearTask& task, float* sums) {
  constexpr int kSpan = min_of(kFormat.group, 32);
  constexpr int kSpans = kBlockInputs / kSpan;
  constexpr int kLines = ceil_div(kFormat.tile_bytes(), kLine);
  const int ahead_blocks = min_of(kBlocksAhead, ceil_div(task.layer.weight.inputs, kBlockInputs));
  const Tiles<kFormat> all = tiles_of<kFormat>(task);
  const int panels = task.outputs.size() / kPanel;
  ptrdiff_t turns[kTaskOutputs / kPanel][kLines];
  for (int line = 0, turn = 0; line < kLines; ++line) {
    for (int panel = 0; panel < panels; ++panel, ++turn)
      turns[turn / kLines][turn % kLines] = panel * all.panel_bytes + ptrdiff_t{line} * kLine;
  }
  for (int block = 0; block < task.layer.weight.inputs; block += kBlockInputs) {
    const std::byte* chunk = task.in.data + block / ByteInputs::kChunk * task.block_stride;
    const std::byte* x = chunk + block % ByteInputs::kChunk;
    const std::byte* headers = chunk + ByteInputs::span_at(block % ByteInputs::kChunk);
    const std::byte* upcoming = all.tile(block) + bytes_ahead<kFormat>(task, all.panel_bytes, block, ahead_blocks);
#pragma GCC unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      const Tiles<kFormat> tiles = all.from_panel(panel);
      const std::byte* words = tiles.tile(block);
      prefetch_groups<1>(task, tiles, block);
      asm("" : "+r"(x));  // Or g++ loads a block's inputs once for all panels, and spills them.
#pragma GCC unroll 4
      for (int at = 0; at < kBlockInputs; at += kSpan) {
        const Range lines = even_part(kLines, kSpans, at / kSpan);
#pragma GCC unroll 8
        for (int line = lines.begin; line < lines.end; ++line)
          __builtin_prefetch(upcoming + turns[panel][line], 0, kStreamLocality);
        add_byte_span<kFormat, kRows, kSpan>(words + at * kPanel / 2, tiles.span_scales(block + at), x + at,
                                             headers + ByteInputs::span_at(at) - ByteInputs::span_at(0),
                                             sums + panel * kPanel);
      }
    }
  }
}

/// A chunk of the task's codes as unsigned bytes, so that many rows share their decoding.
struct DecodedChunk {
  static constexpr int kVectors = kTaskOutputs / kLanes;

  Quads quads[ByteInputs::kChunk / 4][kVectors];
  Vec scales[ByteInputs::kChunk / kPanel][kVectors];
  Pairs zeros[ByteInputs::kChunk / kPanel][kVectors];
};

static_assert(sizeof(DecodedChunk) <= sizeof(float) * kWidenedInputs * kTaskOutputs);

template <BlockFormat kFormat>
void decode_chunk(const LinearTask& task, Range inputs, int span, DecodedChunk& to) {
  constexpr int kInWord = 8 / kFormat.bits;
  constexpr int kWords = kFormat.words();
  constexpr int kScaleBytes = Tiles<kFormat>::kSpanScaleBytes;
  const Tiles<kFormat> all = tiles_of<kFormat>(task);
  for (int v = 0; v < task.outputs.size() / kLanes; ++v) {
    const Tiles<kFormat> tiles = all.from_panel(v / kPanelVectors);
    const ptrdiff_t lane = v % kPanelVectors * kLanes;
    for (int at = 0; at < inputs.size(); at += kBlockInputs) {
      const std::byte* words = tiles.tile(inputs.begin + at) + sizeof(uint32_t) * lane;
      prefetch_groups<1>(task, tiles, inputs.begin + at);
#pragma GCC unroll 8
      for (int word = 0; word < kWords; ++word) {
        Quads quads[kInWord];
        load_quads<kFormat>(words + word * kLine, quads);
        for (int i = 0; i < kInWord; ++i) to.quads[at / 4 + word * kInWord + i][v] = quads[i];
      }
    }
    for (int at = 0, index = 0; at < inputs.size(); at += span, ++index) {
      const std::byte* scales = tiles.span_scales(inputs.begin + at) + lane * kScaleBytes;
      to.scales[index][v] = load_span_scale<kFormat>(scales);
      if constexpr (kFormat.has_zeros) to.zeros[index][v] = load_byte_zeros<kFormat>(scales);
    }
  }
}

/// sums[row][output] += the product over one decoded chunk.
template <bool kHasZeros>
struct ByteProduct {
  const DecodedChunk& codes;
  const std::byte* x;
  int inputs;
  int span;
  float* sums;
};

template <int kRows, int kPanels, bool kHasZeros>
[[gnu::noinline]] void multiply_tile(const ByteProduct<kHasZeros>& product, int first_row, int first_panel) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kAll = DecodedChunk::kVectors;
  const int first = first_panel * kPanelVectors;
  const int span = product.span;
  const Quads* quads = &product.codes.quads[0][first];
  const Vec* scales = &product.codes.scales[0][first];
  const Pairs* zeros = &product.codes.zeros[0][first];
  const std::byte* x = product.x + ptrdiff_t{first_row} * ByteInputs::kChunkBytes;
  const std::byte* headers = x + ByteInputs::span_at(0);
  float* sums = product.sums + ptrdiff_t{first_row} * kTaskOutputs + ptrdiff_t{first_panel} * kPanel;
#pragma GCC unroll 1
  for (const std::byte* last = x + product.inputs; x != last; scales += kAll, zeros += kAll, headers += span / 2) {
    Ints sum[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sum[i / kVectors][i % kVectors] =
          start_of_span<kHasZeros>(headers + i / kVectors * ByteInputs::kChunkBytes, zeros[i % kVectors]);
    }
    const std::byte* end = x + span;
#pragma GCC unroll 1
    do {
#pragma GCC unroll 4
      for (int quad = 0; quad < 4; ++quad, quads += kAll) {
        constexpr int kHeld = kRows < kVectors && kLanes < kPanel ? 1 : kVectors;  // As in add_pairs.
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; v += kHeld) {
          Quads held[kHeld];
#pragma GCC unroll 8
          for (int i = 0; i < kHeld; ++i) held[i] = quads[v + i];
#pragma GCC unroll 24
          for (int i = 0; i < kRows * kHeld; ++i)
            accumulate_quads(sum[i / kHeld][v + i % kHeld], held[i % kHeld], splat_quad(x, i / kHeld, quad));
        }
      }
      x += kPanel;
    } while (x != end);
    asm("" : "+r"(sums));  // Or g++ keeps the totals in registers from span to span, and spills others.
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = i / kVectors;
      finish_span(sum[row][i % kVectors], scales[i % kVectors], headers + row * ByteInputs::kChunkBytes,
                  sums + row * kTaskOutputs + i % kVectors * kLanes);
    }
  }
}

/// The tiles share out the prefetching of the `bytes` of each panel that come next.
template <bool kHasZeros>
void multiply_bytes(const ByteProduct<kHasZeros>& product, int rows, int panels, Upcoming next, int bytes) {
  const int tiles = ceil_div(rows, kTileRows);
  for (int tile = 0; tile < tiles; ++tile) {
    const Range lines = even_part(ceil_div(bytes, kLine), tiles, tile);
    for (int panel = 0; panel < panels; ++panel) {
      for (ptrdiff_t line = lines.begin; line < lines.end; ++line)
        __builtin_prefetch(next.data + panel * next.panel_bytes + line * kLine, 0, 2);
    }
    multiply_rows(product, even_part(rows, tiles, tile), panels);
  }
}

/// Sums all inputs for the task's rows and outputs, into `sums` [rows][kTaskOutputs].
template <BlockFormat kFormat>
void sum_bytes(const LinearTask& task, const Leaf& /*all*/, float* sums) {
  constexpr int kChunkBlocks = ByteInputs::kChunk / kBlockInputs;
  const int rows = task.in.count;
  const int inputs = round_up(task.layer.weight.inputs, kBlockInputs);
  std::memset(sums, 0, sizeof(float) * rows * kTaskOutputs);
  bool is_done = false;
  if constexpr (kFormat.bits == 4) {
    constexpr void (*kStreamers[])(const LinearTask&, float*) = {
        stream_byte_codes<kFormat, 1>, stream_byte_codes<kFormat, 2>, stream_byte_codes<kFormat, 3>,
        stream_byte_codes<kFormat, 4>};
    is_done = rows <= 4;
    if (is_done) kStreamers[rows - 1](task, sums);
  }
  auto& decoded = *widening_scratch<DecodedChunk>(task);
  const Tiles<kFormat> tiles = tiles_of<kFormat>(task);
  const int span = ByteInputs::span_of(task.layer.weight);
  for (int first = 0; !is_done && first < inputs; first += ByteInputs::kChunk) {
    const int count = min_of(ByteInputs::kChunk, inputs - first);
    decode_chunk<kFormat>(task, {first, first + count}, span, decoded);
    const Upcoming next{tiles.tile(first) + bytes_ahead<kFormat>(task, tiles.panel_bytes, first, count / kBlockInputs),
                        tiles.panel_bytes};
    multiply_bytes<kFormat.has_zeros>(
        {decoded, task.in.data + first / ByteInputs::kChunk * task.block_stride, count, span, sums}, rows,
        task.outputs.size() / kPanel, next, kChunkBlocks * kFormat.tile_bytes());
  }
  if constexpr (kFormat.has_group_scales && kFormat.groups() > 0) scale_sums<kFormat>(task, sums);
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
