#include "weights.hpp"

#include <algorithm>
#include <bit>

namespace shardwise::op_tests {
namespace {

/// Any 256 rows have every byte, since multiplying by an odd number permutes them.
int byte_at(int seed, int row, int column) {
  return (row * (2 * pick(128, seed, 0, column) + 1) + pick(256, seed + 1, 0, column)) % 256;
}

uint8_t code_at(BlockFormat format, Grain grain, int row, int column) {
  constexpr int kWholeE4M3[] = {0x00, 0x38, 0x40, 0x44, 0x48, 0x4a, 0x4c, 0x4e, 0x50};
  const int byte = byte_at(1, row, column);
  if (format.code != Code::E4M3) return byte >> (8 - format.bits);
  const int size = byte % 128;
  return byte - size + (grain == Grain::Coarse ? kWholeE4M3[size % 9] : size % 127);
}

/// Up to 2^exponent, and of either sign. Fine ones have `bits` bits.
float scale_at(Grain grain, int bits, int exponent, int row, int group) {
  constexpr float kCoarse[] = {1, -0.5F, 0.25F};
  const int least = 1 << (bits - 1);
  const float factor = grain != Grain::Coarse ? std::ldexp(least + pick(least, 3, row, group), -bits) : 1;
  return std::ldexp(factor * kCoarse[pick(3, 4, row, group)], exponent);
}

/// It keeps weights within 1/2.
float group_scale_at(BlockFormat format, Grain grain, int row, int group) {
  const auto scale = [&](int exponent) { return scale_at(grain, 24, exponent, row, group); };
  const bool is_coarse = grain == Grain::Coarse;
  switch (format.code) {
    case Code::Integer:
      return affine_scale(scale(-1 - format.bits), byte_at(30, row, group) >> (8 - format.bits), format.bits);
    case Code::E4M3:
      return scale(is_coarse ? -4 : -10);
    case Code::E2M1:
      return scale(is_coarse ? -6 : -13);
  }
  __builtin_unreachable();
}

/// The exponents of E8M0 scales. Extreme ones take weights from the least number of the type, of which only float16
/// keeps subnormals, to 6 times the largest scale.
Range exponents_of(Grain grain, DType dtype) {
  if (grain != Grain::Extreme) return {grain == Grain::Coarse ? -6 : -12, -3};
  return dtype == DType::Float16 ? Range{-23, 14} : Range{-125, 126};
}

/// Writes one of a block's own scales, and returns its value.
float write_block_scale(BlockFormat format, Grain grain, DType dtype, int row, int group, std::byte* to) {
  const int byte = byte_at(32, row, group);
  switch (format.scale) {
    case BlockScale::None:
      break;
    case BlockScale::BFloat16: {
      const float scale = scale_at(grain, 8, -format.bits, row, group);
      convert(&scale, DType::Float32, to, DType::BFloat16, 1);
      return scale;
    }
    case BlockScale::E4M3:
      *to = static_cast<std::byte>(grain == Grain::Coarse ? 0x38 + byte % 16 : byte % 127);  // From 1 to 3.75, or all.
      return code_value(blocks_of(WeightFormat::Fp8), static_cast<uint32_t>(*to));
    case BlockScale::E8M0: {
      const Range exponents = exponents_of(grain, dtype);
      const int exponent = exponents.begin + byte % exponents.size();
      *to = static_cast<std::byte>(127 + exponent);
      return std::ldexp(1.0F, exponent);
    }
  }
  return 1;
}

Matrix shape_of(PartFormat format, DType dtype, int rows, int inputs) {
  Matrix shape{
      .dtype = dtype, .outputs = rows, .inputs = inputs, .format = format.codes, .fp8_inputs = format.fp8_inputs};
  if (!has_group_scales(format.codes)) return shape;
  shape.scales.lead = format.lead;
  if (format.group > 0) shape.scales.shift = std::countr_zero(static_cast<unsigned>(format.group));
  shape.scales.count = shape.scales.group_of(round_up(inputs, kBlockInputs) - 1) + 1;
  return shape;
}

}  // namespace

std::string PartFormat::name() const {
  return str_cat(name_of(codes), group > 0 ? str_cat(" in groups of ", group) : "",
                 lead > 0 ? str_cat(" from input ", lead) : "", fp8_inputs ? " with fp8 inputs" : "");
}

std::vector<PartFormat> formats_for_coarse_inputs() {
  std::vector<PartFormat> formats(std::begin(kFormats), std::end(kFormats));
  formats.push_back(kFp8Inputs);
  return formats;
}

bool may_take_bytes(const Target& target, WeightFormat format) {
  return !target.on_gpu && !target.reproducible && target.dtype != DType::Float32 && format != WeightFormat::Dense &&
         format != WeightFormat::Fp8;
}

DType operand_dtype(const Target& target, WeightFormat format) {
  return target.kernels == "amx" && may_take_bytes(target, format) ? DType::BFloat16 : target.dtype;
}

Values fine_inputs(const Target& target, WeightFormat format, int seed, int rows, int width) {
  if (!may_take_bytes(target, format)) return random_values(target.dtype, seed, rows, width);
  const int span = 8 * blocks_of(format).bits;
  return {rows, width, [&](int row, int k) {
            const bool is_largest = k % kTile == row % kTile;
            const int whole = (is_largest ? 254 * pick(2, seed, row, k) : pick(255, seed, row, k)) - 127;
            return std::ldexp(static_cast<float>(whole), -7 - (row + k / span) % 3);
          }};
}

Values coarse_inputs(const Target& target, WeightFormat format, int seed, int rows, int width) {
  if (may_take_bytes(target, format)) return fine_inputs(target, format, seed, rows, width);
  return {rows, width, [&](int row, int k) { return pick(17, seed, row, k) / 8.0F - 1; }};
}

Weights::Weights(Device& device, PartFormat format, Grain grain, int rows, int inputs)
    : device_(device),
      grain_(grain),
      shape_(shape_of(format, device.target().dtype, rows, inputs)),
      values_(rows, round_up(inputs, kBlockInputs)),
      expansion_errors_(rows, values_.columns),
      group_scales_(rows, shape_.scales.count,
                    [&](int row, int group) { return group_scale_at(blocks_of(format.codes), grain, row, group); }),
      stored_(row_bytes() * rows) {
  if (!shape_.is_quantized() && grain != Grain::Coarse) values_ = random_values(shape_.dtype, 5, rows, inputs);
  for (int row = 0; row < rows; ++row) {
    const StoredRows to = shape_.rows_at(stored_.data() + row_bytes() * row, 1);
    for (int first = 0; first < inputs; first += kBlockInputs) {
      std::byte unused[kMaxBlockBytes];
      if (shape_.is_quantized()) {
        make_block(format.codes, row, first, to.at(0, first / kBlockInputs));
      } else if (grain == Grain::Coarse) {
        make_block(WeightFormat::Int8, row, first, unused);
      }
    }
    if (!shape_.is_quantized()) convert(values_[row], DType::Float32, to.data, shape_.dtype, inputs);
  }
}

void Weights::make_block(WeightFormat format, int row, int first, std::byte* block) {
  const BlockFormat blocks = blocks_of(format);
  uint8_t codes[kBlockInputs] = {};
  for (int i = 0; i < std::min(kBlockInputs, shape_.inputs - first); ++i)
    codes[i] = code_at(blocks, grain_, row, first + i);
  pack_codes(codes, blocks.bits, block);

  float own_scales[kMaxBlockScales] = {1};
  std::byte* to = block + sizeof(uint32_t) * blocks.words();
  for (int i = 0; i < blocks.groups(); ++i, to += blocks.scale_bytes())
    own_scales[i] = write_block_scale(blocks, grain_, shape_.dtype, row, first / blocks.group + i, to);
  float halves[] = {1, 1};
  for (int half = 0; blocks.has_group_scales && half < 2; ++half)
    halves[half] = group_scales_[row][shape_.scales.group_of(first + half * kLeastGroup)];

  decode_block(block, format, halves, values_[row] + first);
  for (int i = 0; grain_ != Grain::Coarse && i < kBlockInputs; ++i) {
    expansion_errors_[row][first + i] =
        expansion_error(values_[row][first + i], double{own_scales[i / blocks.group]} * halves[i / kLeastGroup]);
  }
}

// A weight may be expanded to the model's type. With group scales, a GPU may first round the product of its scales.
double Weights::expansion_error(double weight, double scale) const {
  if (weight == 0) return 0;
  const DType expanded = operand_dtype(device_.target(), shape_.format);
  const double least_normal = expanded == DType::Float16 ? 0x1p-14 : 0;
  const auto rounding = [&](double size) { return unit_roundoff(expanded) * std::max(size, least_normal); };
  const bool rounds_scale = device_.target().on_gpu && has_group_scales(shape_.format);
  const double first = rounds_scale ? std::abs(weight / scale) * rounding(std::abs(scale)) : 0;
  return first + rounding(std::abs(weight) + first);
}

Matrix Weights::pack(int outputs, FunctionRef<int(int)> source) const {
  Matrix matrix = shape_;
  matrix.outputs = outputs;
  matrix.data = device_.allocate(row_bytes() * outputs);
  device_.backend().pack(
      [&](int first, StoredRows out) {
        for (int row = 0; row < out.count; ++row) std::copy_n(stored(source(first + row)), row_bytes(), out.at(row, 0));
      },
      matrix);
  if (!has_group_scales(matrix.format)) return matrix;
  std::vector<float> scales(static_cast<size_t>(outputs) * matrix.scales.count);
  for (int row = 0; row < outputs; ++row) {
    const float* own = group_scales_[source(row)];
    for (int group = 0; group < matrix.scales.count; ++group) scales[matrix.scales.place(row, group)] = own[group];
  }
  matrix.scales.data = device_.array(scales);
  return matrix;
}

Matrix Weights::pack(int outputs) const {
  return pack(outputs, [&](int row) { return row % values_.rows; });
}

Bounded Weights::dot(const float* x, int row, std::span<const Leaf> leaves) const {
  const float* weights = values_[row];
  const double* expansion_errors = expansion_errors_[row];
  double value = 0;
  double error = 0;
  double size = 0;
  double weight_size = 0;
  int terms = 0;
  for (const Leaf& leaf : leaves) {
    for (const Range& run : leaf.runs) {
      for (int k = run.begin; k < run.end; ++k) {
        if (x[k] == 0) continue;
        const double weight = weights[k];
        value += x[k] * weight;
        error += std::abs(x[k]) * expansion_errors[k];
        size += std::abs(x[k] * weight);
        weight_size += std::abs(weight);
        ++terms;
      }
    }
  }
  const Target& target = device_.target();
  if (grain_ != Grain::Coarse) {
    // An addition a term. Hopper's three TF32 products for one of float32 miss less than 2^-19 of it.
    error += (terms * kUlp + 0x1p-19) * size;
    // AMX splits float16 operands, and leaves out the product of the low parts, which are below 2^-7 and 2^-8.
    if (target.kernels == "amx" && target.dtype == DType::Float16) error += 0x1p-15 * size;
  }
  if (grain_ == Grain::Extreme) error += terms * 0x1p-126;  // A subnormal product may be flushed.
  if (shape_.is_quantized() && shape_.format != WeightFormat::Fp8 && !target.on_gpu) {
    // The CPU rounds inputs, which are within 1, to steps of 1 / 32767, and for float32 rounds the rest again. Each of
    // those planes adds once for every group and every edge of a leaf, and its scales cost a few roundings.
    const int group = std::min(blocks_of(shape_.format).group, kLeastGroup);
    error += (target.dtype == DType::Float32 ? 0x1p-30 : 0.5 / 32767) * weight_size;
    error += (ceil_div(2 * shape_.inputs, group) + 4 * kLeaves) * kUlp * size;
  }
  return {value, error};
}

}  // namespace shardwise::op_tests
