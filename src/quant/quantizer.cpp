#include "quant/quantizer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/wide_vectors.hpp"
#include "quant/e4m3.hpp"
#include "quant/word_order.hpp"

#ifdef __SSE__
#include <xmmintrin.h>
#endif

namespace shardwise {
namespace {

// Each lane tries one scale, so sums run in order whatever the processor.
using Lanes = float __attribute__((vector_size(16)));
using LaneBits = uint32_t __attribute__((vector_size(16)));
constexpr int kLanes = 4;
constexpr uint32_t kBFloat16Step = 1 << 16;  // Between neighbouring bfloat16 values, in the bits of a float.

Lanes nearest(Lanes values) { return (values + 0x1.8p23F) - 0x1.8p23F; }

Lanes clamp(Lanes values, float least, float most) {
#ifdef __SSE__  // g++ would spend eight instructions.
  return _mm_min_ps(_mm_max_ps(values, _mm_set1_ps(least)), _mm_set1_ps(most));
#else
  return values > most ? Lanes{} + most : (values > least ? values : Lanes{} + least);
#endif
}

/// Away from zero by `bias` in the bits, and then towards zero.
Lanes to_bfloat16(Lanes values, LaneBits bias) {
  return std::bit_cast<Lanes>((std::bit_cast<LaneBits>(values) + bias) & ~(kBFloat16Step - 1));
}

struct Best {
  float scale = 0;
  float error = INFINITY;

  void offer(Lanes scales, Lanes errors) {
    for (int lane = 0; lane < kLanes; ++lane) {
      if (errors[lane] < error) *this = {scales[lane], errors[lane]};
    }
  }
};

/// The finest scale that clips nothing, or a slightly coarser one whose multiples lie nearer the important values.
float choose_8_bit_scale(const float* values, float peak, const float* importance) {
  constexpr uint32_t kTries = 16;
  const auto scales_from = [&](uint32_t first) {
    return to_bfloat16(Lanes{} + std::abs(peak) / 127, (LaneBits{1, 2, 3, 4} + first) * kBFloat16Step - 1);
  };
  Best best{scales_from(0)[0]};
  for (uint32_t first = 0; importance != nullptr && first < kTries; first += kLanes) {
    const Lanes scales = scales_from(first);
    const Lanes inverses = 1 / scales;
    Lanes errors{};
    for (int i = 0; i < kBlockInputs; ++i) {
      const Lanes miss = nearest(values[i] * inverses) * scales - values[i];
      errors += importance[i] * miss * miss;
    }
    best.offer(scales, errors);
  }
  return best.scale;
}

/// Puts the peak at several places near -8, fits a scale to each set of codes, and keeps the closest fit. Larger
/// values count for more.
float choose_4_bit_scale(const float* values, float peak) {
  constexpr int kGroup = kInt4Blocks.group;
  constexpr Lanes kPlaces[] = {{-7, -7.3F, -7.6F, -7.9F}, {-8.15F, -8.4F, -8.7F, -9}};
  float squares = 0;
  for (int i = 0; i < kGroup; ++i) squares += values[i] * values[i];
  const float typical = std::sqrt(squares / kGroup);
  const Lanes inverses[] = {kPlaces[0] / peak, kPlaces[1] / peak};
  Lanes cross[2] = {};
  Lanes own[2] = {};
  for (int i = 0; i < kGroup; ++i) {
    const Lanes value = values[i] - Lanes{};
    const Lanes weight = (std::abs(values[i]) + typical) - Lanes{};
#pragma GCC unroll 2
    for (int some = 0; some < 2; ++some) {
      const Lanes codes = clamp(nearest(value * inverses[some]), -8, 7);
      cross[some] += weight * codes * value;
      own[some] += weight * codes * codes;
    }
  }
  Best best{to_bfloat16(Lanes{} + peak / -8, LaneBits{})[0]};
  for (int some = 0; some < 2; ++some) {
    const Lanes scales = to_bfloat16(cross[some] / own[some], LaneBits{} + kBFloat16Step / 2);
    best.offer(scales, scales * (scales * own[some] - 2 * cross[some]));
  }
  return best.scale;
}

/// The bits of the largest size. NaN counts as larger than any, so that it reaches the logits.
int32_t largest_size(const float* values, int count) {
  int32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, std::bit_cast<int32_t>(values[i]) & INT32_MAX);
  return largest;
}

/// The value of that size.
float find_peak(const float* values, int count) {
  const int32_t largest = largest_size(values, count);
  int positives = 0;
  for (int i = 0; i < count; ++i) positives += static_cast<int>(std::bit_cast<int32_t>(values[i]) == largest);
  return positives > 0 ? std::bit_cast<float>(largest) : -std::bit_cast<float>(largest);
}

float choose_scale(WeightFormat format, const float* values, float peak, const float* importance) {
  switch (format) {
    case WeightFormat::Dense:
    case WeightFormat::Fp8:
    case WeightFormat::AffineInt8:
    case WeightFormat::AffineInt4:
    case WeightFormat::Nvfp4:
    case WeightFormat::Mxfp4:
      break;
    case WeightFormat::Int8:
      return choose_8_bit_scale(values, peak, importance);
    case WeightFormat::Int4:
      return choose_4_bit_scale(values, peak);
  }
  __builtin_unreachable();
}

void quantize_block(const float* values, const float* importance, WeightFormat format, std::byte* block) {
  const BlockFormat blocks = blocks_of(format);
  float scales[2] = {};
  for (int group = 0; group < blocks.groups(); ++group) {
    const float* some = values + ptrdiff_t{group} * blocks.group;
    const float peak = find_peak(some, blocks.group);
    if (!std::isfinite(peak)) {
      scales[group] = NAN;
    } else if (peak != 0) {
      scales[group] = choose_scale(format, some, peak, importance);
    }
  }
  encode_block(values, scales, format, block);
}

/// It puts a group's peak on E4M3's largest value.
float choose_fp8_scale(const float* values, int count) {
  const auto peak = std::bit_cast<float>(with_wide_vectors([=] { return largest_size(values, count); }));
  return std::isfinite(peak) ? peak / 448 : NAN;
}

void encode_fp8_block(const float* values, float scale, std::byte* block) {
  const float divisor = scale > 0 ? scale : 1;
  uint8_t codes[kBlockInputs];
  for (int i = 0; i < kBlockInputs; ++i) codes[i] = to_e4m3(values[i] / divisor);
  uint32_t words[kBlockInputs / 4];
  std::memcpy(words, codes, sizeof(words));
  for (uint32_t& word : words) word = in_block_order<8>(word);
  std::memcpy(block, words, sizeof(words));
}

/// The inputs before a padded column.
int unpadded(const Quantizer& quantizer, int column) {
  const int size = quantizer.head_size;
  return std::min(column / padded(size) * size + std::min(column % padded(size), size), quantizer.inputs);
}

/// The group scale of the inputs that blocks `own` hold. `values` begin with those of block `first`.
float group_scale(const Quantizer& quantizer, const float* values, int first, Range own) {
  const Range inputs = quantizer.inputs_of(own);
  return choose_fp8_scale(values + inputs.begin - unpadded(quantizer, first * kBlockInputs), inputs.size());
}

}  // namespace

int Quantizer::blocks() const { return ceil_div(inputs / head_size * padded(head_size), kBlockInputs); }

Range Quantizer::inputs_of(Range some) const {
  return {unpadded(*this, some.begin * kBlockInputs), unpadded(*this, some.end * kBlockInputs)};
}

void Quantizer::for_each_run(int first, int block, FunctionRef<void(Range, int)> visit) const {
  const int stride = padded(head_size);
  const int origin = unpadded(*this, first * kBlockInputs);
  for (int place = 0; place < kBlockInputs;) {
    const int column = (first + block) * kBlockInputs + place;
    const int length = std::min(stride - column % stride, kBlockInputs - place);
    visit({unpadded(*this, column) - origin, unpadded(*this, column + length) - origin}, place);
    place += length;
  }
}

Range Quantizer::blocks_in(Range groups) const {
  if (format.group == 0) return {0, blocks()};
  return {groups.begin * format.group / kBlockInputs,
          std::min(ceil_div(groups.end * format.group, kBlockInputs), blocks())};
}

Range Quantizer::deciding(Range some) const {
  return has_group_scales(format.codes) ? blocks_in(format.groups_of(some)) : some;
}

void Quantizer::quantize(Rows values, int first, StoredRows blocks) const {
  const int origin = deciding({first, first + blocks.width}).begin;
  for (int row = 0; row < blocks.count; ++row) {
    Range group;
    float scale = 0;
    for (int block = first; block < first + blocks.width; ++block) {
      float own[kBlockInputs] = {};
      for_each_run(origin, block - origin, [&](Range run, int place) {
        std::copy_n(values.row<float>(row) + run.begin, run.size(), own + place);
      });
      std::byte* to = blocks.at(row, block - first);
      if (format.codes != WeightFormat::Fp8) {
        quantize_block(own, importance.empty() ? nullptr : &importance[size_t{kBlockInputs} * block], format.codes, to);
        continue;
      }
      if (!group.contains(block)) {
        group = deciding({block, block + 1});
        scale = group_scale(*this, values.row<float>(row), origin, group);
      }
      with_wide_vectors([&] { encode_fp8_block(own, scale, to); });
    }
  }
}

void Quantizer::measure(Rows values, int first, Rows scales) const {
  const int origin = blocks_in({first, first + 1}).begin;
  for (int row = 0; row < scales.count; ++row) {
    for (int group = first; group < first + scales.width; ++group) {
      scales.row<float>(row)[group - first] =
          group_scale(*this, values.row<float>(row), origin, blocks_in({group, group + 1}));
    }
  }
}

void Quantizer::dequantize(StoredRows blocks, Rows scales, Rows values) const {
  for (int row = 0; row < blocks.count; ++row) {
    for (int block = 0; block < blocks.width; ++block) {
      float halves[2] = {};
      if (has_group_scales(format.codes)) {
        const Range groups = format.groups_of({block, block + 1});
        halves[0] = scales.row<float>(row)[groups.begin];
        halves[1] = scales.row<float>(row)[groups.end - 1];
      }
      float own[kBlockInputs];
      decode_block(blocks.at(row, block), format.codes, halves, own);
      for_each_run(0, block, [&](Range run, int place) {
        std::copy_n(own + place, run.size(), values.row<float>(row) + run.begin);
      });
    }
  }
}

// A trained norm gives its largest weights to inputs that are large already, so an input's size goes with about their
// square. GPT-2 has a few that are hundreds of times the others; ignoring them costs it 2% in perplexity.
void Quantizer::weigh_by_norm(std::vector<float> weights) {
  importance = std::move(weights);
  for (float& weight : importance) weight = (weight * weight) * (weight * weight);
  importance.resize(size_t{kBlockInputs} * blocks());
}

}  // namespace shardwise
