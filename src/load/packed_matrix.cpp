#include "load/packed_matrix.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "core/errors.hpp"
#include "core/wide_vectors.hpp"
#include "quant/four_words.hpp"
#include "quant/word_order.hpp"

namespace shardwise {
namespace {

constexpr int kPatchBytes = 256 << 10;  // Repacked while they are in the second-level cache.
constexpr size_t kScaleGap = 1024;      // Copying this many bytes costs less than a call to read.
constexpr int kAwqOutputs[] = {0, 2, 4, 6, 1, 3, 5, 7};
constexpr int kAwqPlaces[] = {0, 4, 1, 5, 2, 6, 3, 7};

constexpr uint32_t in_every_code(uint32_t value, int bits) { return value * (bits == 4 ? 0x11111111 : 0x01010101); }

constexpr Range in_units(Range values, int each) { return {values.begin / each, ceil_div(values.end, each)}; }

int bytes_of(ScaleType type) {
  switch (type) {
    case ScaleType::Float32:
      return 4;
    case ScaleType::Float16:
    case ScaleType::BFloat16:
      return 2;
    case ScaleType::E4M3:
    case ScaleType::E8M0:
      return 1;
  }
  __builtin_unreachable();
}

/// NaN stands for a value that may be no scale.
void widen_scales(const std::byte* from, ScaleType type, float* to, int count) {
  switch (type) {
    case ScaleType::Float32:
      return convert(from, DType::Float32, to, DType::Float32, count);
    case ScaleType::Float16:
      return convert(from, DType::Float16, to, DType::Float32, count);
    case ScaleType::BFloat16:
      return convert(from, DType::BFloat16, to, DType::Float32, count);
    case ScaleType::E4M3:
      std::transform(from, from + count, to, [](std::byte code) {
        return code >= std::byte{0x7f} ? NAN : code_value(blocks_of(WeightFormat::Fp8), static_cast<uint32_t>(code));
      });
      return;
    case ScaleType::E8M0:
      std::transform(from, from + count, to, [](std::byte code) {
        return code == std::byte{0xff} ? NAN : std::ldexp(1.0F, static_cast<int>(code) - 127);
      });
      return;
  }
}

/// In each lane, nibble j of word i becomes nibble i of word j.
void transpose_nibbles(FourWords (&words)[8]) {
  constexpr uint32_t kMasks[] = {0x0f0f0f0f, 0x00ff00ff, 0x0000ffff};
#pragma GCC unroll 3
  for (int stage = 0; stage < 3; ++stage) {
    const int apart = 1 << stage;
#pragma GCC unroll 8
    for (int low = 0; low < 8; ++low) {
      if ((low & apart) != 0) continue;
      const FourWords differing = ((words[low] >> (4 * apart)) ^ words[low + apart]) & kMasks[stage];
      words[low + apart] ^= differing;
      words[low] ^= differing << (4 * apart);
    }
  }
}

/// Gives AWQ's codes the packing of `Packing::Words`.
Patch read_awq_codes(const Grid& grid, Range rows, Range inputs) {
  const Range units = in_units(rows, 8);
  const int columns = ceil_div(inputs.size(), 8);
  const Patch lines = grid.read_lines(inputs, units);
  Patch codes(8 * round_up(units.size(), 4), ptrdiff_t{4} * round_up(columns, 4));
  with_wide_vectors([from = lines.row(0), line_stride = lines.stride(), last = inputs.size() - 1, count = units.size(),
                     columns, to = codes.row(0), stride = codes.stride()] {
    for (ptrdiff_t unit = 0; unit < count; unit += 4) {
      for (int first = 0; first < columns; first += 4) {
        FourWords words[4][8];  // By column and nibble. A lane is a unit.
        for (int column = 0; column < 4; ++column) {
          for (int i = 0; i < 8; ++i)
            words[column][i] = load_four(from + 4 * unit + std::min(8 * (first + column) + i, last) * line_stride);
          transpose_nibbles(words[column]);
        }
        for (int nibble = 0; nibble < 8; ++nibble) {
          FourWords square[] = {words[0][nibble], words[1][nibble], words[2][nibble], words[3][nibble]};
          transpose_four(square);
          for (int i = 0; i < 4; ++i)
            store_four(to + (8 * (unit + i) + kAwqOutputs[nibble]) * stride + ptrdiff_t{4} * first, square[i]);
        }
      }
    }
  });
  codes.skip_rows(rows.begin % 8);
  return codes;
}

/// Moves whole blocks' codes. Returns whether one is E4M3's NaN.
template <BlockFormat kFormat>
bool reorder_codes(const std::byte* from, ptrdiff_t from_stride, uint32_t flipped, StoredRows out) {
  return with_wide_vectors([=, to = out.data, stride = out.at(1, 0) - out.data, rows = out.count, blocks = out.width] {
    constexpr size_t kWords = kFormat.words();
    uint32_t carries[kWords] = {};
    for (int row = 0; row < rows; ++row) {
      for (ptrdiff_t block = 0; block < blocks; ++block) {
        const std::byte* source = from + row * from_stride + block * 4 * kFormat.words();
        std::byte* target = to + row * stride + block * kFormat.bytes();
#pragma GCC ivdep
#pragma GCC unroll 1
        for (size_t i = 0; i < kWords; ++i) {
          uint32_t word = 0;
          std::memcpy(&word, source + 4 * i, 4);
          if constexpr (kFormat.code == Code::E4M3) carries[i] |= (word & 0x7f7f7f7f) + 0x01010101;
          word = in_block_order<kFormat.bits>(word ^ flipped);
          std::memcpy(target + 4 * i, &word, 4);
        }
      }
    }
    return std::ranges::any_of(carries, [](uint32_t carry) { return (carry & 0x80808080) != 0; });
  });
}

}  // namespace

PackedMatrix::PackedMatrix(PackedLayout layout) : layout_(std::move(layout)) {
  const auto& [format, outputs, inputs, packing, codes, scales, zeros, type, scale_outputs, scale_inputs, symmetric,
               factor] = layout_;
  const int unit = packing == Packing::Bytes ? 1 : 4;
  if (format == WeightFormat::Dense || std::min({outputs, inputs, scale_outputs, scale_inputs}) < 1 ||
      codes.unit != unit || scales.unit != bytes_of(type) || (zeros && zeros->unit != unit)) {
    fail(ErrorKind::State, "tensor ", codes.name, " was described with sizes that no format has");
  }
  blocks_ = blocks_of(format);
  const int each = 8 * unit / blocks_.bits;
  const int groups = ceil_div(inputs, scale_inputs);
  packing == Packing::Awq ? codes.check(ceil_div(outputs, each), inputs) : codes.check(outputs, ceil_div(inputs, each));
  scales.check(ceil_div(outputs, scale_outputs), groups);
  if (zeros) zeros->check(ceil_div(scales.rows, packing == Packing::Bytes ? 1 : each), groups);
}

void PackedMatrix::refuse(const Grid& grid, const char* problem) const {
  fail(ErrorKind::Checkpoint, "tensor ", grid.name, " in ", grid.storage->name(), " has ", problem,
       "; download it again, or quantise the model again");
}

bool PackedMatrix::fits(const Quantizer& quantizer) const {
  const MatrixFormat wanted = quantizer.format;
  const bool is_one_group = layout_.scale_inputs >= layout_.inputs;
  if (wanted.codes != layout_.format || quantizer.inputs != layout_.inputs) return false;
  if (blocks_.groups() > 0) {
    const ScaleType own = blocks_.scale == BlockScale::BFloat16 ? ScaleType::BFloat16
                          : blocks_.scale == BlockScale::E4M3   ? ScaleType::E4M3
                                                                : ScaleType::E8M0;
    return !quantizer.pads_heads() && layout_.scale_inputs == blocks_.group && layout_.scale_outputs == 1 &&
           layout_.scale_type == own && layout_.symmetric;
  }
  return is_one_group || (!quantizer.pads_heads() && wanted.group > 0 && layout_.scale_inputs % wanted.group == 0);
}

Patch PackedMatrix::read_codes(Range rows, Range inputs) const {
  if (layout_.packing == Packing::Awq) return read_awq_codes(layout_.codes, rows, inputs);
  return layout_.codes.read(rows, in_units(inputs, 8 * layout_.codes.unit / blocks_.bits));
}

uint8_t PackedMatrix::code_at(const Patch& codes, int row, int input) const {
  const int bits = blocks_.bits;
  const int middle = layout_.packing == Packing::Bytes ? 0 : 1 << (bits - 1);
  const int code = ((codes.get<uint8_t>(row, input * bits / 8) >> (input * bits % 8)) ^ middle) & ((1 << bits) - 1);
  if (blocks_.code == Code::E4M3 && code % 0x80 == 0x7f) refuse(layout_.codes, "a code that stands for NaN");
  return code;
}

Patch PackedMatrix::read_scale_values(Range rows, Range groups) const {
  const Range stored_rows = in_units(rows, layout_.scale_outputs);
  const Patch stored = layout_.scales.read(stored_rows, groups, kScaleGap);
  const ptrdiff_t bytes = ptrdiff_t{sizeof(float)} * groups.size();
  const int count = stored_rows.size() * groups.size();
  Patch values(stored_rows.size(), bytes);
  auto* all = reinterpret_cast<float*>(values.row(0));
  if (stored.stride() == ptrdiff_t{layout_.scales.unit} * groups.size()) {
    widen_scales(stored.row(0), layout_.scale_type, all, count);
  } else {
    for (int row = 0; row < stored_rows.size(); ++row)
      widen_scales(stored.row(row), layout_.scale_type, all + ptrdiff_t{row} * groups.size(), groups.size());
  }
  int spoilt = 0;
  for (int i = 0; i < count; ++i) spoilt |= static_cast<int>(!std::isfinite(all[i]));
  if (spoilt != 0) refuse(layout_.scales, "a value that can be no scale, such as NaN");
  if (layout_.scale_outputs == 1) return values;
  Patch repeated(rows.size(), bytes);
  for (int row = 0; row < rows.size(); ++row)
    std::memcpy(repeated.row(row), values.row((rows.begin + row) / layout_.scale_outputs - stored_rows.begin), bytes);
  return repeated;
}

Patch PackedMatrix::read_zeros(Range rows, Range groups) const {
  const int count = groups.size();
  Patch zeros(rows.size(), count);
  if (!layout_.zeros) {
    std::memset(zeros.row(0), 0, size_t{1} * rows.size() * count);
    return zeros;
  }
  const int bits = blocks_.bits;
  const int each = layout_.packing == Packing::Bytes ? 1 : 32 / bits;
  const Range units = in_units(in_units(rows, layout_.scale_outputs), each);
  const Patch stored = layout_.zeros->read(units, groups, kScaleGap);
  const uint32_t ones = layout_.packing == Packing::Gptq ? in_every_code(1, bits) : 0;
  for (int row = 0; row < rows.size(); ++row) {
    const int own = (rows.begin + row) / layout_.scale_outputs;
    const std::byte* __restrict from = stored.row(own / each - units.begin);
    auto* __restrict to = reinterpret_cast<int8_t*>(zeros.row(row));
    if (layout_.packing == Packing::Bytes) {
      std::memcpy(to, from, count);
      continue;
    }
    const int shift = bits * (layout_.packing == Packing::Awq ? kAwqPlaces[own % each] : own % each);
    for (int group = 0; group < count; ++group) {
      uint32_t word = 0;
      std::memcpy(&word, from + sizeof(word) * group, sizeof(word));
      to[group] = static_cast<int8_t>((((word + ones) >> shift) & ((1U << bits) - 1)) - (1U << (bits - 1)));
    }
  }
  const auto is_set = [](std::byte zero) { return zero != std::byte{}; };
  if (layout_.symmetric && std::any_of(zeros.row(0), zeros.row(rows.size()), is_set))
    refuse(*layout_.zeros, "zero points off the middle, where the config says that they are symmetric");
  return zeros;
}

template <WeightFormat kFormat>
void PackedMatrix::copy_block_scales(SteppedRows rows, int first, StoredRows out) const {
  constexpr BlockFormat kBlocks = blocks_of(kFormat);
  constexpr int kBytes = kBlocks.groups() * kBlocks.scale_bytes();
  const Range groups =
      overlap({first * kBlocks.groups(), (first + out.width) * kBlocks.groups()}, {0, layout_.scales.columns});
  const Range covered = rows.covering(out.count);
  if constexpr (kBlocks.scale == BlockScale::BFloat16) {  // For their checks.
    read_scale_values(covered, groups);
    read_zeros(covered, groups);
  }
  const Patch stored = layout_.scales.read(covered, groups, kScaleGap);
  const int bytes = groups.size() * kBlocks.scale_bytes();
  uint8_t largest = 0;
  for (int row = 0; row < out.count; ++row) {
    const auto* from = reinterpret_cast<const uint8_t*>(stored.row(row * rows.step));
    for (int i = 0; i < bytes; ++i) largest = std::max(largest, from[i]);
    std::byte* to = out.at(row, 0) + 4 * kBlocks.words();
    int done = 0;
    for (; done + kBytes <= bytes; done += kBytes, to += kBlocks.bytes()) std::memcpy(to, from + done, kBytes);
    if (done == bytes) continue;
    std::memset(to, 0, kBytes);
    std::memcpy(to, from + done, bytes - done);
  }
  if ((kBlocks.scale == BlockScale::E4M3 && largest >= 0x7f) || (kBlocks.scale == BlockScale::E8M0 && largest == 0xff))
    refuse(layout_.scales, "a value that can be no scale, such as NaN");
}

template <WeightFormat kFormat>
void PackedMatrix::repack(const Quantizer& quantizer, SteppedRows rows, int first, StoredRows out) const {
  constexpr BlockFormat kBlocks = blocks_of(kFormat);
  const Range inputs = quantizer.inputs_of({first, first + out.width});
  const int lead = inputs.begin % 8;
  const Patch codes = read_codes(rows.covering(out.count), {inputs.begin - lead, inputs.end});
  const int whole = quantizer.pads_heads() ? 0 : inputs.size() / kBlockInputs;
  const uint32_t flipped = layout_.packing == Packing::Bytes ? 0 : in_every_code(1 << (kBlocks.bits - 1), kBlocks.bits);
  if (reorder_codes<kBlocks>(codes.row(0), rows.step * codes.stride(), flipped, out.columns(0, whole)))
    refuse(layout_.codes, "a code that stands for NaN");
  for (int row = 0; whole < out.width && row < out.count; ++row) {
    for (int block = whole; block < out.width; ++block) {
      uint8_t own[kBlockInputs] = {};
      quantizer.for_each_run(first, block, [&](Range run, int place) {
        for (int i = 0; i < run.size(); ++i) own[place + i] = code_at(codes, row * rows.step, lead + run.begin + i);
      });
      pack_codes(own, kBlocks.bits, out.at(row, block));
    }
  }
  if constexpr (kBlocks.groups() > 0) copy_block_scales<kFormat>(rows, first, out);
}

// A call to read costs as much as copying some kilobytes, so a patch is long in the direction of the file's lines.
void PackedMatrix::read_blocks(const Quantizer& quantizer, SteppedRows rows, int first, StoredRows out) const {
  const int blocks = kPatchBytes / (4 * blocks_.words() * rows.step);
  const int width = is_transposed() ? std::max(blocks / out.count, 2) : out.width;
  const int height = is_transposed() ? out.count : std::max(blocks / out.width, 1);
  with_quantized_format(layout_.format, [&]<WeightFormat kFormat>() {
    for (int row = 0; row < out.count; row += height) {
      for (int block = 0; block < out.width; block += width) {
        repack<kFormat>(
            quantizer, {rows.first + row * rows.step, rows.step}, first + block,
            out.rows(row, std::min(height, out.count - row)).columns(block, std::min(width, out.width - block)));
      }
    }
  });
}

void PackedMatrix::read_scales(const Quantizer& quantizer, SteppedRows rows, int first, Rows out) const {
  if (blocks_.groups() > 0) {
    for (int row = 0; row < out.count; ++row) std::fill_n(out.row<float>(row), out.width, layout_.factor);
    return;
  }
  // The file's group for each of ours. Those that hold only padding repeat the last.
  std::vector<int> origins(out.width);
  for (int group = 0; group < out.width; ++group)
    origins[group] = std::min((first + group) * quantizer.format.group, layout_.inputs - 1) / layout_.scale_inputs;
  const Range groups{origins.front(), origins.back() + 1};
  const Patch scales = read_scale_values(rows.covering(out.count), groups);
  const Patch zeros = blocks_.has_zeros ? read_zeros(rows.covering(out.count), groups) : Patch();
  auto* all = reinterpret_cast<float*>(scales.row(0));
  if (blocks_.has_zeros) {
    const auto* points = reinterpret_cast<const int8_t*>(zeros.row(0));
    const int count = rows.covering(out.count).size() * groups.size();
    for (int i = 0, bits = blocks_.bits; i < count; ++i) all[i] = affine_scale(all[i], points[i], bits);
  }
  for (int row = 0; row < out.count; ++row) {
    const float* own = all + ptrdiff_t{row} * rows.step * groups.size();
    float* to = out.row<float>(row);
    if (groups.size() == out.width) {
      std::copy_n(own, out.width, to);
    } else {
      for (int group = 0; group < out.width; ++group) to[group] = own[origins[group] - groups.begin];
    }
  }
}

void PackedMatrix::decode(Range rows, Range inputs, std::byte* to) const {
  const Range groups = in_units(inputs, layout_.scale_inputs);
  const int origin = inputs.begin / 8 * 8;
  const Patch codes = read_codes(rows, {origin, inputs.end});
  const Patch scales = read_scale_values(rows, groups);
  const Patch zeros = read_zeros(rows, groups);
  float values[256];
  for (int code = 0; code < 1 << blocks_.bits; ++code) values[code] = code_value(blocks_, code);
  for (int row = 0; row < rows.size(); ++row) {
    for (int group = 0; group < groups.size(); ++group) {
      const int first = (groups.begin + group) * layout_.scale_inputs;
      const Range own = overlap({first, first + layout_.scale_inputs}, inputs);
      const float zero = zeros.get<int8_t>(row, group);
      const auto scale = scales.get<float>(row, group);
      for (int input = own.begin; input < own.end; ++input, to += sizeof(float)) {
        const float value = (values[code_at(codes, row, input - origin)] - zero) * scale * layout_.factor;
        std::memcpy(to, &value, sizeof(value));
      }
    }
  }
}

void PackedMatrix::read(size_t offset, size_t bytes, std::byte* to) const {
  const size_t width = layout_.inputs;
  for (size_t at = offset / sizeof(float), end = (offset + bytes) / sizeof(float); at < end;) {
    const auto row = static_cast<int>(at / width);
    const auto input = static_cast<int>(at % width);
    const auto count = static_cast<int>(std::min(end - at, width - input));
    const int rows = input == 0 ? std::max(static_cast<int>((end - at) / width), 1) : 1;
    decode({row, row + rows}, {input, input + count}, to + (sizeof(float) * at - offset));
    at += size_t{1} * rows * count;
  }
}

}  // namespace shardwise
