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

  void fill_blocks(int first_row, StoredRows out) const {
    constexpr float kScales[] = {0.25F, -0.5F};
    for (int index = 0; index < out.count * out.width; ++index) {
      const int row = index / out.width;
      const int block = index % out.width;
      encode_block((*this)[first_row + row] + ptrdiff_t{block} * kBlockInputs, kScales, out.dtype.format,
                   out.at(row, block));
    }
  }

 private:
  static constexpr int kShift = 7;  // Rows overlap.
  std::vector<float> values_;
};

float dot(const float* left, const float* right, int count) {
  return std::transform_reduce(left, left + count, right, 0.0F);
}

class SelfTest {
 public:
  SelfTest(Backend& backend, DType dtype, WeightFormat format, int head_stride)
      : backend_(backend),
        activations_(backend.traits().activations),
        attention_{
            .heads = {0, 1}, .kv_heads = {0, 1}, .head_stride = head_stride, .cache_type = dtype, .scale = 0.125F},
        memory_(backend.allocate(3 * area_bytes_ + attention_.layer_bytes(), Use::Workspace)) {
    backend.reserve({.rows = kRows, .outputs = 1, .pages = 1},
                    {.heads = 1,
                     .kv_heads = 1,
                     .head_stride = head_stride,
                     .widest_input = kInputs,
                     .vocabulary = kWidth,
                     .quantized_values = format == WeightFormat::Dense ? 0 : size_t{kWidth} * kInputs});
  }

  void check_products(WeightFormat format) {
    const Matrix weight{area(2), attention_.cache_type, kWidth, kInputs, format};
    backend_.pack(
        [&](int first, StoredRows out) {
          out.dtype.is_block() ? pattern_.fill_blocks(first, out) : pattern_.fill(first, as_numbers(out));
        },
        weight);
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
         ": the ", kernel, " kernel gave ", found, " for ", expected,
         "; try another dtype or device, or update the driver and install shardwise again");
  }

  Backend& backend_;
  DType activations_;
  Attention attention_;
  Pattern pattern_{std::max(kInputs, 3 * attention_.head_stride)};
  size_t area_bytes_ = sizeof(float) * std::max(kWidth * kInputs, 3 * kPrompt * attention_.head_stride);
  Buffer memory_;  // Three areas, and then a page.
};

}  // namespace

void self_test(Backend& backend, DType dtype, const ModelSpec& spec) {
  std::set<WeightFormat> formats;
  std::set<int> head_strides;
  for (const WeightFormat* format : spec.all<WeightFormat>()) formats.insert(*format);
  for (const AttentionSpec* block : spec.all<AttentionSpec>()) head_strides.insert(padded(block->head_dim));
  for (const LatentAttentionSpec* block : spec.all<LatentAttentionSpec>()) head_strides.insert(padded(block->latent));
  for (const int head_stride : head_strides) {
    SelfTest test(backend, dtype, spec.narrowest_format(), head_stride);
    for (const WeightFormat format : formats) test.check_products(format);
    test.check_norm();
    test.check_attention({0, kPrompt});
    test.check_attention({kPrompt, kPrompt + 1});
    test.check_sampling();
  }
}

}  // namespace shardwise
