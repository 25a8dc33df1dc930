#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "cpu/backend.hpp"
#include "support.hpp"

namespace shardwise::cpu {
namespace {

double exact(Activation activation, double x) {
  switch (activation) {
    case Activation::None:
      break;
    case Activation::Relu:
      return std::max(x, 0.0);
    case Activation::ReluSquared:
      return x * std::max(x, 0.0);
    case Activation::Gelu:
      return x * std::erfc(-x / std::sqrt(2)) / 2;
    case Activation::GeluTanh:
      return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
    case Activation::QuickGelu:
      return x / (1 + std::exp(-1.702 * x));
    case Activation::Silu:
      return x / (1 + std::exp(-x));
  }
  return x;
}

/// Sends `values` through a layer of one input, whose weights they are.
template <class Stored>
std::vector<float> through_layer(const Kernels& kernels, std::vector<Stored> values, DType dtype,
                                 Activation activation) {
  const auto count = static_cast<int>(values.size());
  float one = 1;
  std::vector<float> out(count);
  std::vector<float> scratch(kLinearScratch);
  for (int first = 0; first < count; first += kTaskOutputs) {
    kernels.linear({.in = dense_rows(&one, DType::Float32, 1, 1),
                    .layer = {{reinterpret_cast<std::byte*>(values.data()), dtype, count, 1}, nullptr, activation},
                    .outputs = {first, first + kTaskOutputs},
                    .out = dense_rows(out.data(), DType::Float32, 1, count),
                    .scratch = scratch.data()});
  }
  return out;
}

TEST(CpuKernels, ActivationsAreRightToFloat32) {
  std::vector<float> inputs(4096);
  for (int i = 0; i < 4096; ++i) inputs[i] = std::sinh(static_cast<float>(i - 2048) / 200);  // Out to 14,000.
  for (const Kernels* kernels : supported_kernels()) {
    for (const Activation activation : {Activation::Relu, Activation::ReluSquared, Activation::Gelu,
                                        Activation::GeluTanh, Activation::QuickGelu, Activation::Silu}) {
      const std::vector<float> outputs = through_layer(*kernels, inputs, DType::Float32, activation);
      for (size_t i = 0; i < inputs.size(); ++i) {
        const double expected = exact(activation, inputs[i]);
        // Four ulp of the input. Swapping the two forms of GELU would be off by a thousand.
        ASSERT_NEAR(outputs[i], expected, 0x1p-21 * std::max<double>(std::abs(inputs[i]), expected))
            << kernels->name << ", activation " << static_cast<int>(activation) << " of " << inputs[i];
      }
    }
  }
}

TEST(CpuKernels, Every16BitWeightWidensExactly) {
  std::vector<uint16_t> patterns(1 << 16);
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = static_cast<uint16_t>(i);
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    std::vector<float> expected(patterns.size());
    convert(patterns.data(), dtype, expected.data(), DType::Float32, patterns.size());
    for (const Kernels* kernels : supported_kernels()) {
      if (kernels->takes_pairs(dtype)) continue;  // It widens nothing.
      const std::vector<float> outputs = through_layer(*kernels, patterns, dtype, Activation::None);
      for (size_t i = 0; i < patterns.size(); ++i) {
        ASSERT_TRUE(outputs[i] == expected[i] || (std::isnan(outputs[i]) && std::isnan(expected[i])))
            << kernels->name << ", " << name_of(dtype) << " " << i;
      }
    }
  }
}

TEST(CpuKernels, InputsRoundAsWeightsDo) {
  std::vector<float> values;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const uint32_t low : {0, 0x7fff, 0x8000, 0x8001}) values.push_back(std::bit_cast<float>(high << 16 | low));
  }
  std::vector<uint16_t> expected(values.size());
  convert(values.data(), DType::Float32, expected.data(), DType::BFloat16, values.size());
  const Kernels& kernels = *supported_kernels().back();
  if (!kernels.takes_pairs(DType::BFloat16)) GTEST_SKIP() << "this processor has no bfloat16 products";
  std::vector<uint16_t> found(values.size());
  kernels.round_to_bfloat16(values.data(), static_cast<int>(values.size()), found.data());
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_TRUE(std::isnan(values[i]) ? (found[i] & 0x7fff) > 0x7f80 : found[i] == expected[i]) << values[i];
  }
}

// Small whole numbers make every sum exact, so any order must give the same result.
TEST(CpuKernels, EveryTileAndBlockSumsEachInputOnce) {
  constexpr int kInputs = 2 * 1024 + 48;
  constexpr int kOutputs = kTaskOutputs + 3 * kPanel;
  constexpr int kRows = kTaskRows + 3;
  std::vector<float> weights(size_t{kOutputs} * kInputs);
  std::vector<float> x(size_t{kRows} * kInputs);
  for (int i = 0; i < std::ssize(weights); ++i) weights[i] = static_cast<float>(mix_bits(i) % 13) - 6;
  for (int i = 0; i < std::ssize(x); ++i) x[i] = static_cast<float>(i % 17 - 8);
  std::vector<float> expected(size_t{kRows} * kOutputs);
  for (int i = 0; i < std::ssize(expected); ++i) {
    for (int k = 0; k < kInputs; ++k)
      expected[i] += x[i / kOutputs * kInputs + k] * weights[i % kOutputs * kInputs + k];
  }

  const auto check = [&](DType dtype) {
    CpuBackend backend(1);
    backend.reserve({.rows = kRows}, {.widest_input = kInputs});
    const Buffer stored = backend.allocate(size_of(dtype) * weights.size(), Use::Weights);
    const Matrix matrix{stored.data(), dtype, kOutputs, kInputs};
    backend.pack(
        [&](int first, Rows out) {
          convert(&weights[size_t{kInputs} * first], DType::Float32, out.data, dtype, size_t{kInputs} * out.count);
        },
        matrix);
    for (const int rows : {1, 2, 3, 4, 5, 6, 7, 13, 16, 17, 25, 40, kTaskRows, kRows}) {
      std::vector<float> out(static_cast<size_t>(rows) * kOutputs);
      backend.linear(dense_rows(x.data(), DType::Float32, rows, kInputs), {matrix},
                     dense_rows(out.data(), DType::Float32, rows, kOutputs));
      EXPECT_TRUE(std::equal(out.begin(), out.end(), expected.begin()))
          << backend.traits().description << ", " << name_of(dtype) << ", " << rows << " rows";
    }
  };
  for (const Kernels* kernels : supported_kernels()) {
    setenv("SHARDWISE_CPU_KERNELS", kernels->name, 1);  // NOLINT(concurrency-mt-unsafe): no other thread runs.
    for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) check(dtype);
  }
  unsetenv("SHARDWISE_CPU_KERNELS");  // NOLINT(concurrency-mt-unsafe)
}

/// Attention of the last of some rows, with one key/value head, in float64.
std::vector<double> exact_attention(const Attention& layer, Rows qkv) {
  const int size = layer.head_stride;
  std::vector<double> out(static_cast<size_t>(layer.group) * size);
  for (ptrdiff_t head = 0; head < layer.group; ++head) {
    const float* query = qkv.row<float>(qkv.count - 1) + head * size;
    std::vector<double> weights(qkv.count);
    for (int token = 0; token < qkv.count; ++token) {
      const float* key = qkv.row<float>(token) + layer.key_column(0);
      weights[token] = std::exp(layer.scale * std::inner_product(query, query + size, key, 0.0));
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int token = 0; token < qkv.count; ++token) {
      const float* value = qkv.row<float>(token) + layer.value_column(0);
      for (int d = 0; d < size; ++d) out[head * size + d] += weights[token] / total * value[d];
    }
  }
  return out;
}

// The group picks the tile, and full pages take another route than the last one. Every type holds these values exactly.
TEST(CpuKernels, DecodeAttentionIsRightForEveryTile) {
  constexpr int kTokens = 2 * kPageTokens + 21;
  constexpr int kSize = 7 * kPanel;
  for (const int group : {1, 2, 3, 4, 5, 6, 7, 13, 25}) {
    Attention layer{.heads = {0, group}, .kv_heads = {0, 1}, .group = group, .head_stride = kSize, .scale = 0.5F};
    std::vector<float> values(size_t{kTokens} * layer.value_column(1));
    for (int i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(mix_bits(i) % 33) / 16 - 1;
    const Rows qkv = dense_rows(values.data(), DType::Float32, kTokens, layer.value_column(1));
    const std::vector<double> expected = exact_attention(layer, qkv);

    for (const Kernels* kernels : supported_kernels()) {
      for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
        layer.cache_type = dtype;
        std::vector<std::byte> cache(3 * layer.layer_bytes(), std::byte{0xff});  // NaN in every type.
        const std::array pages{&cache[2 * layer.layer_bytes()], cache.data(), &cache[layer.layer_bytes()]};
        for (int token = 0; token < kTokens; ++token) {
          kernels->append(layer, 0, qkv.row<float>(token), nullptr, pages[token / kPageTokens], token % kPageTokens);
        }
        std::vector<float> out(expected.size());
        std::vector<float> scratch(attention_scratch(kSize));
        kernels->attend({.layer = &layer,
                         .kv_heads = layer.kv_heads,
                         .queries = layer.heads,
                         .first_position = kTokens - 1,
                         .pages = pages.data(),
                         .qkv = qkv.rows(kTokens - 1, 1),
                         .out = dense_rows(out.data(), DType::Float32, 1, group * kSize),
                         .scratch = scratch.data()});
        for (size_t i = 0; i < out.size(); ++i) {
          ASSERT_NEAR(out[i], expected[i], 1e-5) << kernels->name << ", " << name_of(dtype) << ", group " << group;
        }
      }
    }
  }
}

}  // namespace
}  // namespace shardwise::cpu
