#include "runtime/self_test.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <vector>

#include "core/errors.hpp"

namespace shardwise {
namespace {

constexpr int kWidth = 64;
constexpr int kInputs = 64 * kLeaves;  // Of products, so that no leaf is empty.
constexpr int kPrompt = 20;
constexpr int kRows = 32;
static_assert(kRows <= kWidth, "an area must hold the inputs as well as the weights");

// They select different kernels for products. More would start cuBLASLt on cards from sm_80, which is slow to load.
constexpr int kRowCounts[] = {1, 4, 12, kRows};

/// -1, 0 or 1. Every type holds these exactly. Rows repeat, so that answers are quick to work out.
class Pattern {
 public:
  static constexpr int kPeriod = 23;

  explicit Pattern(int width) : values_(kShift * kPeriod + width) {
    for (size_t index = 0; index < values_.size(); ++index)
      values_[index] = static_cast<float>(mix_bits(index) % 3) - 1;
  }

  const float* operator[](int row) const { return values_.data() + ptrdiff_t{kShift} * (row % kPeriod); }

  void fill(int first_row, Rows out) const {
    for (int row = 0; row < out.count; ++row)
      convert((*this)[first_row + row], DType::Float32, out.at(row, 0), out.dtype, out.width);
  }

 private:
  static constexpr int kShift = 7;  // Rows overlap.
  std::vector<float> values_;
};

/// Writes a Pattern in a quantised format. Scales are powers of two that change from group to group and from row to
/// row, as do zero points, so every weight is exact.
class PatternCoder {
 public:
  explicit PatternCoder(const Matrix& matrix) : format_(blocks_of(matrix.format)), scales_(matrix.scales) {
    for (int code = (1 << format_.bits) - 1; code >= 0; --code) {
      const float value = code_value(format_, code);
      if (std::abs(value) <= kLargest && value == std::round(value)) codes_[static_cast<int>(value) + kLargest] = code;
    }
  }

  std::vector<float> group_scales(int rows) const {
    std::vector<float> all(size_t{1} * rows * scales_.count);
    for (int row = 0; row < rows; ++row) {
      for (int group = 0; group < scales_.count; ++group) {
        const float scale = group_scale(row, group);
        all[scales_.place(row, group)] =
            format_.has_zeros ? affine_scale(scale, zero(row, group), format_.bits) : scale;
      }
    }
    return all;
  }

  void fill(const Pattern& pattern, int first_row, StoredRows out) const {
    for (int row = 0; row < out.count; ++row) {
      for (int block = 0; block < out.width; ++block)
        fill_block(pattern[first_row + row], first_row + row, block * kBlockInputs, out.at(row, block));
    }
  }

 private:
  static constexpr int kLargest = 4;  // Of the codes' values.

  float group_scale(int row, int group) const { return format_.has_group_scales && (row + group) % 2 == 0 ? -0.5F : 1; }
  int zero(int row, int group) const { return format_.has_zeros ? (row + group) % 5 - 2 : 0; }

  /// Writes one of a block's own scales, 1 or 1/2, and returns it.
  float write_block_scale(int halvings, std::byte* to) const {
    const float scale = std::ldexp(1.0F, -halvings);
    switch (format_.scale) {
      case BlockScale::None:
        return 1;
      case BlockScale::BFloat16:
        convert(&scale, DType::Float32, to, DType::BFloat16, 1);
        break;
      case BlockScale::E4M3:
        *to = static_cast<std::byte>((7 - halvings) << 3);
        break;
      case BlockScale::E8M0:
        *to = static_cast<std::byte>(127 - halvings);
        break;
    }
    return scale;
  }

  void fill_block(const float* values, int row, int first, std::byte* block) const {
    uint8_t codes[kBlockInputs];
    std::byte* scale_at = block + sizeof(uint32_t) * format_.words();
    for (int begin = 0; begin < kBlockInputs; begin += format_.group, scale_at += format_.scale_bytes()) {
      const float own = write_block_scale((row + (first + begin) / format_.group) % 2, scale_at);
      for (int i = begin; i < begin + format_.group; ++i) {
        const int group = scales_.group_of(first + i);
        codes[i] =
            codes_[static_cast<int>(values[first + i] / own / group_scale(row, group)) + zero(row, group) + kLargest];
      }
    }
    pack_codes(codes, format_.bits, block);
  }

  BlockFormat format_;
  GroupScales scales_;
  uint8_t codes_[2 * kLargest + 1] = {};  // By value, from -kLargest.
};

/// Those that a checkpoint came with, and the engine's own for any other kind of codes in the spec.
std::vector<MatrixFormat> distinct_formats(const ModelSpec& spec) {
  std::vector<MatrixFormat> formats;
  for (const auto& [module, format] : spec.formats) {
    if (std::ranges::count(formats, format) == 0) formats.push_back(format);
  }
  for (const WeightFormat* codes : spec.all<WeightFormat>()) {
    if (std::ranges::count(formats, *codes, &MatrixFormat::codes) == 0) formats.emplace_back(*codes);
  }
  return formats;
}

float dot(const float* left, const float* right, int count) {
  return std::transform_reduce(left, left + count, right, 0.0F);
}

class SelfTest {
 public:
  SelfTest(Backend& backend, DType dtype, std::span<const MatrixFormat> formats, CacheFormat cache_format,
           int head_stride)
      : backend_(backend),
        activations_(backend.traits().activations),
        attention_{.heads = {0, 1},
                   .kv_heads = {0, 1},
                   .head_stride = head_stride,
                   .cache_type = dtype,
                   .cache_format = cache_format,
                   .scale = 0.125F},
        memory_(backend.allocate(3 * area_bytes_ + attention_.layer_bytes(), Use::Workspace)) {
    const bool has_codes =
        std::ranges::any_of(formats, [](MatrixFormat one) { return one.codes != WeightFormat::Dense; });
    const bool has_fp8_inputs = std::ranges::any_of(formats, &MatrixFormat::fp8_inputs);
    backend.reserve({.rows = kRows, .outputs = 1, .pages = 1},
                    {.heads = 1,
                     .kv_heads = 1,
                     .head_stride = head_stride,
                     .widest_input = kInputs,
                     .vocabulary = kWidth,
                     .quantized_values = has_codes ? size_t{kWidth} * kInputs : 0,
                     .widest_fp8_input = has_fp8_inputs ? kInputs : 0});
  }

  void check_products(MatrixFormat format) {
    const Matrix weight = given_matrix(format);
    const Rows in = given(0, activations_, kRows, kInputs);
    constexpr int kPeriod = Pattern::kPeriod;
    float answers[kPeriod][kPeriod];
    for (int row = 0; row < kPeriod; ++row) {
      for (int column = 0; column < kPeriod; ++column)
        answers[row][column] = dot(pattern_[row], pattern_[column], kInputs);
    }
    for (const int rows : kRowCounts) {
      const Rows out = spoilt(DType::Float32, rows, kWidth);
      backend_.linear(in.rows(0, rows), {.weight = weight}, out);
      expect("matrix product", out, weight.is_quantized() ? kRounding : 0,
             [&](int row, int column) { return answers[row % kPeriod][column % kPeriod]; });
    }
  }

  void check_norm() {
    const Rows in = given(0, DType::Float32, 1, kWidth);
    const Rows weight = given(1, activations_, 1, kWidth, 2);
    const Rows out = spoilt(activations_, 1, kWidth);
    backend_.normalize({in, out, {.weight = weight.data, .kind = NormKind::Rms, .width = kWidth}});
    const float scale = std::sqrt(kWidth / dot(pattern_[0], pattern_[0], kWidth));
    expect("norm", out, kRounding, [&](int, int column) { return pattern_[0][column] * scale * pattern_[1][column]; });
  }

  /// Row p of the pattern is the query, key and value of position p.
  void check_attention(Range positions) {
    const int size = attention_.head_stride;
    const Rows qkv = given(positions.begin, activations_, positions.size(), 3 * size);
    const Rows out = spoilt(activations_, positions.size(), size);
    run(positions, {}, [&](const Step& step) { backend_.attention(step, attention_, qkv, out); });
    std::vector<float> weights;
    expect("attention", out, kRounding, [&](int row, int column) {
      const int position = positions.begin + row;
      if (column == 0) {
        weights.resize(position + 1);
        for (int key = 0; key <= position; ++key)
          weights[key] = std::exp(attention_.scale * dot(pattern_[position], pattern_[key] + size, size));
      }
      float sum = 0;
      for (int key = 0; key <= position; ++key) sum += weights[key] * pattern_[key][2 * size + column];
      return sum / std::accumulate(weights.begin(), weights.end(), 0.0F);
    });
  }

  void check_sampling() {
    constexpr int kLargest = 41;
    const Rows logits = given(0, DType::Float32, 1, kWidth);
    const float peak = 2;
    backend_.upload(std::as_bytes(std::span(&peak, 1)), logits.at(0, kLargest));
    const StepResult result = run({0, 1}, {Output{}}, [&](const Step& step) { backend_.sample(step, logits); });
    if (result.sampled.front().token != kLargest) refuse("sampling", result.sampled.front().token, kLargest);
  }

 private:
  static constexpr float kRounding = 0.02F;  // A few times that of bfloat16, for values near 1.

  std::byte* area(int index) const { return memory_.data() + index * area_bytes_; }

  Rows given(int first_row, DType dtype, int rows, int width, int place = 0) {
    std::vector<std::byte> bytes(size_of(dtype) * rows * width);
    pattern_.fill(first_row, dense_rows(bytes.data(), dtype, rows, width));
    backend_.upload(bytes, area(place));
    return dense_rows(area(place), dtype, rows, width);
  }

  Matrix given_matrix(MatrixFormat format) {
    Matrix weight{area(2), attention_.cache_type, kWidth, kInputs, format.codes, format.fp8_inputs};
    if (!weight.is_quantized()) {
      backend_.pack([&](int first, StoredRows out) { pattern_.fill(first, as_numbers(out)); }, weight);
      return weight;
    }
    if (has_group_scales(format.codes)) {
      std::byte* const scales = area(2) + area_bytes_ / 2;  // Codes take little more than a quarter.
      weight.scales = GroupScales::of(format, {0, weight.width()});
      weight.scales.data = reinterpret_cast<const float*>(scales);
      const std::vector<float> values = PatternCoder(weight).group_scales(kWidth);
      backend_.upload(std::as_bytes(std::span(values)), scales);
    }
    const PatternCoder coder(weight);
    backend_.pack([&](int first, StoredRows out) { coder.fill(pattern_, first, out); }, weight);
    return weight;
  }

  /// Room for a result, full of NaN, so that a kernel which writes nothing fails.
  Rows spoilt(DType dtype, int rows, int width) {
    backend_.upload(std::vector(size_of(dtype) * rows * width, std::byte{0xff}), area(1));
    return dense_rows(area(1), dtype, rows, width);
  }

  StepResult run(Range positions, std::vector<Output> outputs, FunctionRef<void(const Step&)> forward) {
    // Asking for hidden states keeps the step from being captured.
    Batch batch{.sequences = {{0, positions.size()}},
                .pages = {0},
                .outputs = std::move(outputs),
                .hidden_states = HiddenStates::Last};
    for (int position = positions.begin; position < positions.end; ++position)
      batch.rows.emplace_back().position = position;
    std::byte* const page = area(3);
    backend_.start_step(batch, {&page, 1}, forward);
    return backend_.finish_step();
  }

  void expect(const char* kernel, Rows result, float tolerance, FunctionRef<float(int row, int column)> answer) {
    std::vector<float> found(size_t{1} * result.count * result.width);
    std::vector<std::byte> bytes(size_of(result.dtype) * found.size());
    backend_.download(result.data, bytes);
    convert(bytes.data(), result.dtype, found.data(), DType::Float32, found.size());
    for (int index = 0; index < std::ssize(found); ++index) {
      const float expected = answer(index / result.width, index % result.width);
      if (!(std::abs(found[index] - expected) <= tolerance)) refuse(kernel, found[index], expected);
    }
  }

  [[noreturn]] void refuse(const char* kernel, double found, double expected) const {
    fail(ErrorKind::Device, backend_.traits().description, " failed its self-test in ", name_of(attention_.cache_type),
         attention_.has_codes() ? " with an fp8 KV cache" : "", ": the ", kernel, " kernel gave ", found, " for ",
         expected, "; try another dtype or device, or update the driver and install shardwise again");
  }

  Backend& backend_;
  DType activations_;
  Attention attention_;
  Pattern pattern_{std::max(kInputs, 3 * attention_.head_stride)};
  size_t area_bytes_ = sizeof(float) * std::max(kWidth * kInputs, 3 * kPrompt * attention_.head_stride);
  Buffer memory_;  // Three areas, and then a page.
};

}  // namespace

void self_test(Backend& backend, DType dtype, const ModelSpec& spec, CacheFormat cache_format) {
  const std::vector<MatrixFormat> formats = distinct_formats(spec);
  std::set<int> head_strides;
  for (const AttentionSpec* block : spec.all<AttentionSpec>()) head_strides.insert(padded(block->head_dim));
  for (const LatentAttentionSpec* block : spec.all<LatentAttentionSpec>()) head_strides.insert(padded(block->latent));
  for (const int head_stride : head_strides) {
    SelfTest test(backend, dtype, formats, cache_format, head_stride);
    for (const MatrixFormat format : formats) test.check_products(format);
    test.check_norm();
    test.check_attention({0, kPrompt});
    test.check_attention({kPrompt, kPrompt + 1});
    test.check_sampling();
  }
}

}  // namespace shardwise
