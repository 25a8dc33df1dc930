#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "core/errors.hpp"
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
TEST(CpuKernels, EveryTileAndBlockSumsEachInputOnce) {
  constexpr int kInputs = 2 * 1024 + 48;
  constexpr int kOutputs = kTaskOutputs + 3 * kPanel;
  constexpr int kRows = kTaskRows + 3;
  const std::vector<float> weights = filled(kOutputs, kInputs, small_weight);
  std::vector<float> x = filled(kRows, kInputs, small_input);
  std::vector<double> expected(size_t{kRows} * kOutputs);
  add_exactly(x, weights, kInputs, {0, kInputs}, expected);

  for_each_kernel_set([&] {
    for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
      Product product(weights, kInputs, dtype, kRows);
      for (const int rows : {1, 2, 3, 4, 5, 6, 7, 13, 16, 17, 25, 40, kTaskRows, kRows}) {
        const std::vector<float> out = product(x, rows);
        EXPECT_TRUE(std::equal(out.begin(), out.end(), expected.begin())) << name_of(dtype) << ", " << rows << " rows";
      }
    }
  });
}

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

/// Attention of the last of some rows, in float64.
std::vector<double> exact_attention(const Attention& layer, Rows qkv) {
  const int size = layer.head_stride;
  std::vector<double> out(static_cast<size_t>(layer.heads.size()) * size);
  for (int head = 0; head < layer.heads.size(); ++head) {
    const int kv_head = layer.kv_head_of(head);
    const float* query = qkv.row<float>(qkv.count - 1) + head * size;
    std::vector<double> weights(qkv.count);
    for (int token = 0; token < qkv.count; ++token) {
      const float* key = qkv.row<float>(token) + layer.key_column(kv_head);
      weights[token] = std::exp(layer.scale * std::inner_product(query, query + size, key, 0.0));
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    for (int token = 0; token < qkv.count; ++token) {
      const float* value = qkv.row<float>(token) + layer.value_column(kv_head);
      for (int d = 0; d < size; ++d) out[head * size + d] += weights[token] / total * value[d];
    }
  }
  return out;
}

/// The last row's attention, in one task or in one for each key/value head.
std::vector<float> decode_attention(const Kernels& kernels, const Attention& layer, Rows qkv, bool together) {
  std::vector<std::byte> cache(3 * layer.layer_bytes(), std::byte{0xff});  // NaN in every type.
  const std::array pages{&cache[2 * layer.layer_bytes()], cache.data(), &cache[layer.layer_bytes()]};
  const int kv_heads = layer.kv_heads.size();
  for (int i = 0; i < qkv.count * kv_heads; ++i) {
    const int token = i / kv_heads;
    kernels.append(layer, i % kv_heads, qkv.row<float>(token), nullptr, pages[token / kPageTokens],
                   token % kPageTokens);
  }
  std::vector<float> out(layer.key_column(0));
  std::vector<float> scratch(attention_scratch(layer.head_stride));
  for (int first = 0, each = together ? kv_heads : 1; first < kv_heads; first += each) {
    const Range heads{first, first + each};
    kernels.attend({.layer = &layer,
                    .kv_heads = heads,
                    .queries = {0, layer.readers(heads).size()},
                    .first_position = qkv.count - 1,
                    .pages = pages.data(),
                    .qkv = qkv.rows(qkv.count - 1, 1),
                    .out = dense_rows(out.data(), DType::Float32, 1, layer.key_column(0)),
                    .scratch = scratch.data()});
  }
  return out;
}

// The group picks the tile, small groups go in pairs of heads, and full pages take another route than the last one.
// Every type holds these values exactly.
TEST(CpuKernels, DecodeAttentionIsRightForEveryTile) {
  constexpr int kTokens = 2 * kPageTokens + 21;
  const std::vector<std::pair<int, Range>> groups_and_heads{
      {1, {0, 1}}, {1, {0, 2}}, {1, {0, 5}}, {2, {0, 2}}, {2, {0, 8}}, {2, {0, 10}},  {2, {1, 8}},  {2, {0, 7}},
      {3, {0, 6}}, {4, {0, 8}}, {5, {0, 5}}, {6, {0, 6}}, {7, {0, 7}}, {13, {0, 13}}, {25, {0, 25}}};
  for (const auto& [group, heads] : groups_and_heads) {
    const Range kv_heads{0, ceil_div(heads.end, group)};
    Attention layer{.heads = heads, .kv_heads = kv_heads, .group = group, .head_stride = 7 * kPanel, .scale = 0.5F};
    const int width = layer.value_column(kv_heads.end);
    std::vector<float> values(size_t{kTokens} * width);
    for (int i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(mix_bits(i) % 33) / 16 - 1;
    const Rows qkv = dense_rows(values.data(), DType::Float32, kTokens, width);
    const std::vector<double> expected = exact_attention(layer, qkv);

    for (const Kernels* kernels : supported_kernels()) {
      for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
        SCOPED_TRACE(str_cat(kernels->name, ", ", name_of(dtype), ", ", heads.size(), " heads in groups of ", group));
        layer.cache_type = dtype;
        const std::vector<float> out = decode_attention(*kernels, layer, qkv, true);
        for (size_t i = 0; i < out.size(); ++i) ASSERT_NEAR(out[i], expected[i], 1e-5);
        EXPECT_EQ(out, decode_attention(*kernels, layer, qkv, false));
      }
    }
  }
}

}  // namespace
}  // namespace shardwise::cpu
