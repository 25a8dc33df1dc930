#pragma once

// The number formats of weights. Each matrix has its own.
//
// Quantised weights lie in blocks. A block holds 64 neighbouring inputs of one output: 32-bit words of codes, and then
// the block's own scales, if the format has those. Some formats have group scales instead, or as well: float32 values
// in a matrix of their own, [outputs, groups]. A weight is its code, less its group's zero point, times its scales.
//
// A word holds neighbouring inputs, the even ones in its low half and the odd ones in its high half, lowest bits first.
// So one shift and one mask give a pair of 16-bit values, which is what both kinds of processor multiply.

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/rows.hpp"

namespace shardwise {

enum class WeightFormat : uint8_t {
  Dense,  // Numbers of the model's type.
  Int8,
  Int4,
  Fp8,
  AffineInt8,
  AffineInt4,
  Nvfp4,
  Mxfp4,
};

inline constexpr WeightFormat kWeightFormats[] = {
    WeightFormat::Dense,      WeightFormat::Int8,       WeightFormat::Int4,  WeightFormat::Fp8,
    WeightFormat::AffineInt8, WeightFormat::AffineInt4, WeightFormat::Nvfp4, WeightFormat::Mxfp4};

const char* name_of(WeightFormat format);

inline constexpr int kBlockInputs = 64;
inline constexpr int kTileBlocks = 16;  // Back ends store the blocks of this many outputs together.

enum class Code : uint8_t {
  Integer,  // In two's complement.
  E4M3,     // Its two NaN codes are never stored.
  E2M1,
};

enum class BlockScale : uint8_t {
  None,
  BFloat16,
  E4M3,  // Neither negative nor NaN.
  E8M0,  // 2^(byte - 127), and not NaN.
};

struct BlockFormat {
  int bits;
  int group = kBlockInputs;  // Inputs that share one of the block's scales.
  Code code = Code::Integer;
  BlockScale scale = BlockScale::BFloat16;
  bool has_group_scales = false;
  bool has_zeros = false;  // See affine_scale.

  SHARDWISE_SHARED constexpr int words() const { return kBlockInputs * bits / 32; }
  SHARDWISE_SHARED constexpr int groups() const { return scale == BlockScale::None ? 0 : kBlockInputs / group; }
  SHARDWISE_SHARED constexpr int scale_bytes() const { return scale == BlockScale::BFloat16 ? 2 : 1; }
  SHARDWISE_SHARED constexpr int bytes() const { return 4 * words() + scale_bytes() * groups(); }
  SHARDWISE_SHARED constexpr int tile_bytes() const { return kTileBlocks * bytes(); }
  SHARDWISE_SHARED constexpr int tile_scales() const { return kTileBlocks * 4 * words(); }  // Where they start.
};

/// For a quantised format.
SHARDWISE_SHARED constexpr BlockFormat blocks_of(WeightFormat format) {
  switch (format) {
    case WeightFormat::Int8:
      return {.bits = 8};
    case WeightFormat::Int4:
      return {.bits = 4, .group = 32};
    case WeightFormat::Fp8:
      return {.bits = 8, .code = Code::E4M3, .scale = BlockScale::None, .has_group_scales = true};
    case WeightFormat::AffineInt8:
      return {.bits = 8, .scale = BlockScale::None, .has_group_scales = true, .has_zeros = true};
    case WeightFormat::AffineInt4:
      return {.bits = 4, .scale = BlockScale::None, .has_group_scales = true, .has_zeros = true};
    case WeightFormat::Nvfp4:
      return {.bits = 4, .group = 16, .code = Code::E2M1, .scale = BlockScale::E4M3, .has_group_scales = true};
    case WeightFormat::Mxfp4:
      return {.bits = 4, .group = 32, .code = Code::E2M1, .scale = BlockScale::E8M0};
    case WeightFormat::Dense:
      break;
  }
  __builtin_unreachable();
}

inline constexpr BlockFormat kInt8Blocks = blocks_of(WeightFormat::Int8);
inline constexpr BlockFormat kInt4Blocks = blocks_of(WeightFormat::Int4);
inline constexpr int kMaxBlockBytes = kInt8Blocks.bytes();
inline constexpr int kMaxBlockScales = 4;

SHARDWISE_SHARED constexpr bool has_group_scales(WeightFormat format) {
  return format != WeightFormat::Dense && blocks_of(format).has_group_scales;
}

[[noreturn]] void fail_as_dense();

/// Calls `visit.operator()<kFormat>()`. For dense weights it throws, and a kernel must not call it.
#ifdef __NVCC__
#pragma nv_exec_check_disable  // A visitor is either host or device code.
#endif
template <class Visitor>
SHARDWISE_SHARED void with_quantized_format(WeightFormat format, Visitor visit) {
  switch (format) {
    case WeightFormat::Dense:
#ifdef __CUDA_ARCH__
      __builtin_unreachable();
#else
      fail_as_dense();
#endif
    case WeightFormat::Int8:
      return visit.template operator()<WeightFormat::Int8>();
    case WeightFormat::Int4:
      return visit.template operator()<WeightFormat::Int4>();
    case WeightFormat::Fp8:
      return visit.template operator()<WeightFormat::Fp8>();
    case WeightFormat::AffineInt8:
      return visit.template operator()<WeightFormat::AffineInt8>();
    case WeightFormat::AffineInt4:
      return visit.template operator()<WeightFormat::AffineInt4>();
    case WeightFormat::Nvfp4:
      return visit.template operator()<WeightFormat::Nvfp4>();
    case WeightFormat::Mxfp4:
      return visit.template operator()<WeightFormat::Mxfp4>();
  }
}

inline constexpr int kUsualGroup = 128;
inline constexpr int kLeastGroup = 32;

/// All that is to know of a matrix's numbers.
struct MatrixFormat {
  WeightFormat codes;
  int group;        // Inputs that share a group scale, counted from the whole matrix's first; or 0 for all of a row.
  bool fp8_inputs;  // Its inputs may be rounded to E4M3, where that is faster.

  /// As the engine itself quantises.
  constexpr MatrixFormat(WeightFormat codes = WeightFormat::Dense)
      : codes(codes),
        group(has_group_scales(codes) && codes != WeightFormat::Nvfp4 ? kUsualGroup : 0),
        fp8_inputs(codes == WeightFormat::Fp8) {}
  constexpr MatrixFormat(WeightFormat codes, int group, bool fp8_inputs)
      : codes(codes), group(group), fp8_inputs(fp8_inputs) {}

  bool operator==(const MatrixFormat&) const = default;

  /// Whether kernels take it: a group is a power of two from kLeastGroup, and for Fp8 from a block. Nvfp4 has none.
  bool is_valid() const;

  /// The groups that some blocks touch.
  Range groups_of(Range blocks) const;

  static void fields(auto visit) {
    visit("codes", &MatrixFormat::codes);
    visit("group", &MatrixFormat::group);
    visit("fp8_inputs", &MatrixFormat::fp8_inputs);
  }
};

/// A group scale with a zero point, which lies in its lowest `bits` bits, in two's complement. The scale is rounded to
/// the other bits, which leaves a float16 or bfloat16 value as it is.
inline float affine_scale(float scale, int zero, int bits) {
  const uint32_t low = (1U << bits) - 1;
  uint32_t word = 0;
  std::memcpy(&word, &scale, sizeof(word));
  word = ((word + low / 2) & ~low) | (zero & low);
  std::memcpy(&scale, &word, sizeof(word));
  return scale;
}

inline bool is_narrower(WeightFormat one, WeightFormat other) {
  return one != WeightFormat::Dense && (other == WeightFormat::Dense || blocks_of(one).bits < blocks_of(other).bits);
}

/// The stored elements that hold this many inputs.
SHARDWISE_SHARED constexpr int stored_width(int inputs, WeightFormat format) {
  return format == WeightFormat::Dense ? inputs : ceil_div(inputs, kBlockInputs);
}

/// An element of a matrix as it is stored: a number of type `number`, or a block.
struct StoredType {
  DType number;
  WeightFormat format;

  SHARDWISE_SHARED constexpr StoredType(DType number = DType::Float32, WeightFormat format = WeightFormat::Dense)
      : number(number), format(format) {}

  SHARDWISE_SHARED constexpr bool is_block() const { return format != WeightFormat::Dense; }
  constexpr bool operator==(const StoredType& other) const {
    return format == other.format && (is_block() || number == other.number);
  }
};

SHARDWISE_SHARED constexpr size_t size_of(StoredType type) {
  return type.is_block() ? blocks_of(type.format).bytes() : size_of(type.number);
}

using StoredRows = RowsOf<StoredType>;

inline StoredRows block_rows(void* data, WeightFormat format, int count, int blocks) {
  return dense_rows(data, StoredType(DType::Float32, format), count, blocks);
}

/// Throws if they are blocks.
Rows as_numbers(StoredRows rows);

/// Converts numbers, and copies blocks to their own format. Throws for anything else.
void convert(const void* from, StoredType from_type, void* to, StoredType to_type, size_t count);

/// Rounds kBlockInputs values to the nearest multiples of their groups' scales, which bfloat16 must hold exactly. For
/// Int8 and Int4.
void encode_block(const float* values, const float* scales, WeightFormat format, std::byte* block);

/// Writes a block's words from the low 4 or 8 bits of kBlockInputs codes.
void pack_codes(const uint8_t* codes, int bits, std::byte* block);

/// What a code stands for, before any zero point or scale.
float code_value(BlockFormat format, uint32_t code);

/// The plain decoder, which is the reference for every kernel. `group_scales` are those of the block's two halves, and
/// are read only if the format has any.
void decode_block(const std::byte* block, WeightFormat format, const float* group_scales, float* values);

/// Where a back end keeps the words and scales of each row of a tile.
/// A matrix is [outputs / kTileBlocks][blocks][tile].
class TileLayout {
 public:
  /// Counts in words or in scales, from the tile's first.
  using Place = int (*)(BlockFormat format, int row, int index);

  /// Throws unless the words are placed by transposing or zipping aligned runs of four, which is how `pack` moves them.
  TileLayout(WeightFormat format, Place word, Place scale);

  /// Writes whole rows of tiles, which lie `pitch` bytes apart, or with no gap.
  void pack(StoredRows blocks, std::byte* tiles, size_t pitch = 0) const;

  /// Reads rows from `first` on.
  void unpack(const std::byte* tiles, int first, StoredRows blocks) const;

 private:
  /// Four runs of four words, each of one row, and the four runs of the tile that they become.
  struct Square {
    uint8_t rows[4];
    uint8_t from[4];  // In bytes, from the block's start.
    uint16_t to[4];   // In bytes.
  };

  void find_squares();
  template <BlockFormat kFormat, bool kZips>
  void pack_as(StoredRows blocks, std::byte* tiles, size_t pitch) const;

  BlockFormat format_;
  bool zips_ = false;  // A square's runs are zipped in pairs, and not transposed.
  Square squares_[kBlockInputs / 4] = {};
  uint16_t words_[kTileBlocks][kBlockInputs / 4] = {};  // In bytes.
  uint16_t scales_[kTileBlocks][kMaxBlockScales] = {};
};

}  // namespace shardwise
