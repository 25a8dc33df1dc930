#include <bit>
#include <cmath>
#include <cstdlib>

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

}  // namespace
}  // namespace shardwise::cpu
