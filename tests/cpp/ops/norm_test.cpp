#include <algorithm>

#include "norms.hpp"

namespace shardwise::op_tests {
namespace {

void check_normalize(Device& device, const Values& x, int width, std::optional<NormOptions> options) {
  const Device::Scope scope(device);
  const ReferenceNorm norm(device.activations(), options, width, 10);
  const Rows residual = device.input(DType::Float32, x);
  const Rows normed = device.output(device.activations(), x.rows, x.columns);
  device.backend().normalize({.residual = residual, .normed = normed, .norm = norm.upload(device)});
  Expected expected = exactly(x);
  for (int row = 0; row < x.rows; ++row) norm.apply(expected[row]);
  expect_stored("normed", device, normed, expected);
  expect_close("residual", device.read(residual), options && options->replaces_residual ? expected : exactly(x));
}

OP_TEST(normalize_is_right_at_every_width) {
  // A GPU thread holds 4, 8, 16 or 40 values, up to widths of 2048, 4096, 8192 and 20480.
  const std::vector<int> widths = device.target().on_gpu
                                      ? std::vector{10, 200, 2048, 2050, 4096, 4100, 8192, 8200, 20480}
                                      : std::vector{10, 16, 200, 2050};
  for (const int width : widths) {
    const Values x = lopsided_values(DType::Float32, 11, 2, width);
    check_normalize(device, x, width, NormOptions{.kind = NormKind::Layer, .biased = true});
    check_normalize(device, x, width, NormOptions{.kind = NormKind::Layer, .replaces_residual = true});
    check_normalize(device, x, width, NormOptions{.kind = NormKind::Rms});
    check_normalize(device, x, width, NormOptions{.kind = NormKind::Rms, .offset = 1});
    check_normalize(device, x, width, NormOptions{.kind = NormKind::Layer, .offset = 1});
    check_normalize(device, x, width, std::nullopt);
  }
}

void check_heads(Device& device, int head_size, float limit, std::optional<NormOptions> options) {
  const int rows = device.target().on_gpu && head_size % 16 == 8 ? 130 : 3;  // A warp then takes eight heads.
  constexpr int kHeads = 11;
  constexpr int kKvHeads = 2;
  constexpr int kAll = kHeads + 2 * kKvHeads;
  const int stride = padded(head_size);
  const Values heads = lopsided_values(device.activations(), 12, rows * kAll, head_size);
  const Values x(rows, kAll * stride, [&](int row, int i) {
    return heads[row * kAll + i / stride][i % stride] * (i / stride % 2 == 0 ? 1 : -1);
  });
  const ReferenceNorm query_norm(device.activations(), options, head_size, 13);
  const ReferenceNorm key_norm(device.activations(), options, head_size, 15);
  const Rows qkv = device.input(device.activations(), x);
  device.backend().adjust_heads({},
                                {.heads = kHeads,
                                 .kv_heads = kKvHeads,
                                 .head_stride = stride,
                                 .limit = limit,
                                 .query_norm = query_norm.upload(device),
                                 .key_norm = key_norm.upload(device)},
                                qkv);
  Expected expected(rows, x.columns, [&](int row, int i) {
    return Bounded{limit > 0 ? std::clamp(x[row][i], -limit, limit) : x[row][i]};
  });
  for (int row = 0; row < rows; ++row) {
    for (int head = 0; head < kHeads + kKvHeads; ++head)
      (head < kHeads ? query_norm : key_norm).apply(expected[row] + head * stride);
  }
  expect_stored(str_cat("heads of ", head_size, ", limit ", limit), device, qkv, expected);
}

OP_TEST(heads_are_limited_and_then_normed) {
  for (const int head_size : {10, 72, 200, 256, 512}) {
    check_heads(device, head_size, 0.75F, std::nullopt);
    check_heads(device, head_size, 0, NormOptions{.kind = NormKind::Rms, .offset = 1});
    check_heads(device, head_size, 0.75F, NormOptions{.kind = NormKind::Layer, .biased = true});
  }
}

OP_TEST(values_come_from_keys_and_queries_get_a_temperature) {
  constexpr int kSize = 272;
  const DType dtype = device.activations();
  const Values x = random_values(dtype, 16, 3, 4 * kSize);
  const ReferenceNorm key_norm(dtype, NormOptions{}, kSize, 13);
  const ReferenceNorm value_norm(dtype, NormOptions{}, kSize, 15);
  const Rows qkv = device.input(dtype, x);
  const HeadRules rules{.heads = 2,
                        .kv_heads = 1,
                        .head_stride = kSize,
                        .key_norm = key_norm.upload(device),
                        .value_norm = value_norm.upload(device),
                        .values_from_keys = true,
                        .temperature = {.gain = 0.5F, .period = 2, .lead = 1}};
  device.run(make_batch({{.positions = {4, 7}}}),
             [&](const Step& step) { device.backend().adjust_heads(step, rules, qkv); });
  Expected expected(x.rows, x.columns, [&](int row, int i) {
    const Bounded temperature{1 + 0.5 * std::log(row == 0 ? 3 : 4), 4 * kUlp};
    return i < 2 * kSize ? Bounded{x[row][i]} * temperature : Bounded{x[row][2 * kSize + i % kSize]};
  });
  for (int row = 0; row < x.rows; ++row) {
    key_norm.apply(expected[row] + 2 * kSize);
    value_norm.apply(expected[row] + 3 * kSize);
  }
  expect_stored("heads", device, qkv, expected);
}

OP_TEST(a_rank_gives_the_squares_of_its_own_heads) {
  constexpr int kSize = 48;
  const Values x = random_values(device.activations(), 17, 2, (3 + 2 * 2) * kSize);
  const Rows out = device.output(DType::Float32, 2 * x.rows, 16);
  device.backend().sum_head_squares(
      {.heads = 3,
       .kv_heads = 2,
       .head_stride = kSize,
       .spanning = {.heads = 8, .kv_heads = 4, .first_head = 3, .first_kv_head = 1, .uncounted = 1}},
      device.input(device.activations(), x), out);
  expect_close("squares", device.read(out), [&](int row, int column) {
    const int head = column >= 3 && column < 6 ? column - 3 : column == 10 ? 4 : -1;
    Sum sum;
    for (int d = 0; row < x.rows && head >= 0 && d < kSize; ++d)
      sum.add(Bounded{x[row][head * kSize + d]} * Bounded{x[row][head * kSize + d]});
    return sum.total();
  });
}

}  // namespace
}  // namespace shardwise::op_tests
