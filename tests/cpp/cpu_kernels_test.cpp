// What only the CPU kernels have. ops/ tests the operations themselves.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "core/errors.hpp"
#include "cpu/backend.hpp"
#include "support.hpp"

namespace shardwise::cpu {
namespace {

/// Sends `values` through a layer of one input, whose weights they are.
template <class Stored>
std::vector<float> through_layer(const Kernels& kernels, std::vector<Stored> values, DType dtype) {
  const auto count = static_cast<int>(values.size());
  float one = 1;
  std::vector<float> out(count);
  std::vector<float> scratch(kLinearScratch);
  for (int first = 0; first < count; first += kTaskOutputs) {
    kernels.linear({.in = dense_rows(&one, DType::Float32, 1, 1),
                    .layer = {{reinterpret_cast<std::byte*>(values.data()), dtype, count, 1}},
                    .outputs = {first, first + kTaskOutputs},
                    .out = dense_rows(out.data(), DType::Float32, 1, count),
                    .scratch = scratch.data()});
  }
  return out;
}

TEST(CpuKernels, Every16BitWeightWidensExactly) {
  std::vector<uint16_t> patterns(1 << 16);
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = static_cast<uint16_t>(i);
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    std::vector<float> expected(patterns.size());
    convert(patterns.data(), dtype, expected.data(), DType::Float32, patterns.size());
    for (const Kernels* kernels : supported_kernels()) {
      if (kernels->takes_pairs(dtype)) continue;  // It widens nothing.
      const std::vector<float> outputs = through_layer(*kernels, patterns, dtype);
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

/// Calls `check` with each kernel set as the one that a new back end chooses.
template <class Check>
void for_each_kernel_set(Check check) {
  for (const Kernels* kernels : supported_kernels()) {
    SCOPED_TRACE(kernels->name);
    setenv("SHARDWISE_CPU_KERNELS", kernels->name, 1);  // NOLINT(concurrency-mt-unsafe): no other thread runs.
    check();
  }
  unsetenv("SHARDWISE_CPU_KERNELS");  // NOLINT(concurrency-mt-unsafe)
}

/// A back end with one matrix.
class Product {
 public:
  Product(const std::vector<float>& weights, int inputs, DType dtype, int most_rows, int threads = 1)
      : backend_(threads),
        stored_(backend_.allocate(size_of(dtype) * weights.size(), Use::Weights)),
        matrix_{stored_.data(), dtype, static_cast<int>(weights.size()) / inputs, inputs} {
    backend_.reserve({.rows = most_rows}, {.widest_input = inputs});
    const auto width = static_cast<size_t>(inputs);
    backend_.pack(
        [&](int first, StoredRows out) {
          convert(&weights[width * first], DType::Float32, out.data, dtype, width * out.count);
        },
        matrix_);
  }

  /// With an `order`, each of its parts' results in turn.
  std::vector<float> operator()(std::vector<float>& x, int rows, const SumOrder* order = nullptr) {
    const int parts = order != nullptr ? order->part_count : 1;
    std::vector<float> sums(static_cast<size_t>(parts) * rows * matrix_.outputs, NAN);
    const Rows in = dense_rows(x.data(), DType::Float32, rows, matrix_.inputs);
    const Rows out = dense_rows(sums.data(), DType::Float32, rows, matrix_.outputs);
    order != nullptr ? backend_.linear_partials(in, {matrix_}, *order, {out, parts})
                     : backend_.linear(in, {matrix_}, out);
    return sums;
  }

 private:
  CpuBackend backend_;
  Buffer stored_;
  Matrix matrix_;
};

template <class Value>
std::vector<float> filled(int rows, int columns, Value value) {
  std::vector<float> values(static_cast<size_t>(rows) * columns);
  for (int i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(value(i));
  return values;
}

/// Adds x * weights^T over some inputs, in float64.
void add_exactly(const std::vector<float>& x, const std::vector<float>& weights, int inputs, Range run,
                 std::span<double> sums) {
  const size_t outputs = weights.size() / inputs;
  for (size_t i = 0; i < sums.size(); ++i) {
    const float* row = &x[i / outputs * inputs];
    const float* weight = &weights[i % outputs * inputs];
    for (int k = run.begin; k < run.end; ++k) sums[i] += double{row[k]} * weight[k];
  }
}

double small_weight(int i) { return static_cast<double>(mix_bits(i) % 13) - 6; }
double small_input(int i) { return i % 17 - 8; }

// Small whole numbers make every sum exact, so any order must give the same result.
// The leaves start and end in the middle of AMX's slabs, one is empty, and the threads cut the outputs and the rows.
TEST(CpuKernels, EveryPartSumsItsOwnLeaves) {
  constexpr int kInputs = 25 * kPanel;
  constexpr int kOutputs = 61 * kPanel;
  constexpr int kRows = 150;
  const SumOrder order{.leaves = {{{{0, 16}, {80, 368}}}, {{{16, 48}, {368, 384}}}, {}, {{{48, 80}, {384, 400}}}},
                       .parts = {{0, 2}, {2, 3}, {3, 4}},
                       .leaf_count = 4,
                       .part_count = 3};
  const std::vector<float> weights = filled(kOutputs, kInputs, small_weight);
  std::vector<float> x = filled(kRows, kInputs, small_input);
  for (const int rows : {2, 20, kRows}) {
    const size_t each = size_t{kOutputs} * rows;
    std::vector<double> expected(order.part_count * each);
    for (int leaf = 0; leaf < order.leaf_count; ++leaf) {
      for (const Range& run : order.leaves[leaf].runs)
        add_exactly(x, weights, kInputs, run, std::span(expected).subspan(std::max(leaf - 1, 0) * each, each));
    }
    for_each_kernel_set([&] {
      for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
        for (const int threads : {1, 5}) {
          EXPECT_TRUE(std::ranges::equal(Product(weights, kInputs, dtype, kRows, threads)(x, rows, &order), expected))
              << name_of(dtype) << ", " << rows << " rows, " << threads << " threads";
        }
      }
    });
  }
}

// Enough rows for AMX to split both operands. Each picks one input, so a result is a single product.
TEST(CpuKernels, Float16WeightsStayExactAndProductsClose) {
  constexpr int kSize = 32;
  // The low parts, whose product is left out, are below 2^-7 and 2^-8. The input's is rounded to 2^-17.
  constexpr double kSplitError = 0x1p-15 + 0x1p-17;
  std::vector<uint16_t> patterns(1 << 16);
  for (size_t i = 0; i < patterns.size(); ++i) patterns[i] = (i & 0x7c00) == 0x7c00 ? 0 : static_cast<uint16_t>(i);
  std::vector<float> weights(patterns.size());  // All that are finite.
  convert(patterns.data(), DType::Float16, weights.data(), DType::Float32, patterns.size());
  const auto diagonal = [](auto value) {
    return filled(kSize, kSize, [&](int i) { return i % (kSize + 1) == 0 ? value(i) : 0; });
  };
  std::vector<float> ones = diagonal([](int) { return 1.0; });
  std::vector<float> full = diagonal([](int i) { return std::sinh(i / 50.0 - 10.01); });

  for_each_kernel_set([&] {
    Product product(weights, kSize, DType::Float16, kSize);
    for (const auto& [x, error] : {std::pair{&ones, 0.0}, std::pair{&full, kSplitError}}) {
      const std::vector<float> out = product(*x, kSize);
      std::vector<double> expected(out.size());
      add_exactly(*x, weights, kSize, {0, kSize}, expected);
      for (size_t i = 0; i < out.size(); ++i) ASSERT_NEAR(out[i], expected[i], error * std::abs(expected[i])) << i;
    }
  });
}

}  // namespace
}  // namespace shardwise::cpu
