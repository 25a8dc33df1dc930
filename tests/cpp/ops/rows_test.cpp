// The small operations that open and close a step.

#include "products.hpp"

namespace shardwise::op_tests {
namespace {

void check_embed(Device& device, WeightFormat format, int width, DType out_type) {
  constexpr int kRows = 50;
  const Device::Scope scope(device);
  const Weights tokens(device, format, Grain::Fine, 32, width);
  const Weights others(device, WeightFormat::Dense, Grain::Fine, 32, width);
  // Some ids lie on each side of the rank's share.
  const Tables tables{.tokens = {tokens.pack(32), {16, 45}},
                      .positions = {others.pack(32), {16, 48}},
                      .token_types = {others.pack(16, [](int row) { return 31 - row; }), {0, 2}},
                      .token_scale = 1.7F};
  Batch batch = make_batch({{.positions = {0, kRows}}});
  for (int row = 0; row < kRows; ++row) {
    batch.rows[row].token = row * 7 % kRows;
    batch.rows[row].position_id = kRows - 1 - row;
    batch.rows[row].token_type = row % 3;
  }
  const Values addend = random_values(DType::Float32, 20, kRows, width);
  for (const bool adds : {false, true}) {
    const Rows given = adds ? device.input(DType::Float32, addend) : Rows{};
    const Rows out = device.output(out_type, kRows + 2, width);
    device.run(batch, [&](const Step& step) { device.backend().embed(step, tables, given, out); });
    expect_close(str_cat(name_of(format), " to ", name_of(out_type)), device.read(out), [&](int row, int column) {
      if (row >= kRows) return Bounded{};
      const BatchRow& own = batch.rows[row];
      Sum sum;
      if (tables.tokens.ids.contains(own.token))
        sum.add(Bounded{tokens.values()[own.token - 16][column]} * Bounded{tables.token_scale});
      if (tables.positions.ids.contains(own.position_id)) sum.add({others.values()[own.position_id - 16][column]});
      if (tables.token_types.ids.contains(own.token_type)) sum.add({others.values()[31 - own.token_type][column]});
      if (adds) sum.add({addend[row][column]});
      return stored_as(out_type, sum.total());
    });
  }
}

OP_TEST(embed_adds_the_rows_that_a_rank_holds) {
  for (const WeightFormat format : {WeightFormat::Dense, WeightFormat::Int8}) {  // Tables have no other formats.
    check_embed(device, format, device.target().on_gpu ? 1040 : 144, DType::Float32);
    check_embed(device, format, 48, device.activations());
  }
}

OP_TEST(rotary_angles_follow_position_and_scaling) {
  constexpr int kPairs = 70;
  constexpr int kThreshold = 2048;
  constexpr int kPositions[] = {0, 1, 77, kThreshold - 1, kThreshold, 5000, 130000};
  const Values frequencies(2, kPairs, [](int set, int pair) {
    return static_cast<float>(std::pow(10000, -pair / double{kPairs}) / (1 + set * pair));
  });
  const Rows on_device = device.input(DType::Float32, frequencies);
  Batch batch = make_batch({{.positions = {0, std::size(kPositions)}}});
  for (size_t row = 0; row < batch.rows.size(); ++row) {
    batch.rows[row].position_id = kPositions[row];
    batch.rows[row].rotary_length = kPositions[row] + 1;
  }
  for (const RotaryScaling scaling : {RotaryScaling::Fixed, RotaryScaling::Dynamic, RotaryScaling::Switched}) {
    const Rotary rotary{.frequencies = on_device.row<float>(0),
                        .gain = 1.2F,
                        .scaling = scaling,
                        .threshold = kThreshold,
                        .factor = 4,
                        .long_frequencies = on_device.row<float>(1)};
    const Rows out = device.output(DType::Float32, std::size(kPositions), 2 * kPairs);
    device.run(batch, [&](const Step& step) { device.backend().rotary_angles(step, rotary, out); });
    expect_close(str_cat("scaling ", static_cast<int>(scaling)), device.read(out), [&](int row, int column) {
      const int pair = column / 2;
      const double length = kPositions[row] + 1;
      double frequency = frequencies[scaling == RotaryScaling::Switched && length > kThreshold ? 1 : 0][pair];
      if (scaling == RotaryScaling::Dynamic && length > kThreshold)
        frequency /= std::pow(4 * length / kThreshold - 3, pair / (kPairs - 1.0));
      // The frequency and the angle are each rounded to float32, and sine and cosine have 2 ulp.
      const double angle = kPositions[row] * frequency;
      return Bounded{column % 2 == 0 ? std::cos(angle) : std::sin(angle), (angle + 2) * kUlp} * Bounded{rotary.gain};
    });
  }
}

OP_TEST(cap_logits_is_a_tanh_that_shows_infinity) {
  constexpr float kCap = 30;
  Values x(2, 1040, [](int row, int i) { return std::sinh((i - 520) / 50.0F + row); });
  x[0][3] = INFINITY;
  x[1][1039] = -INFINITY;
  const Rows logits = device.input(DType::Float32, x);
  device.backend().cap_logits(logits, 0.5F, kCap);
  // Kernels take cap * (1 - 2 / (exp(2x / cap) + 1)). The quotient is up to 2 and has 3 ulp, the exponential moves it
  // by up to 3 ulp of 1, and the last two operations round.
  expect_close("logits", device.read(logits), [&](int row, int i) {
    return Bounded{std::isinf(x[row][i]) ? NAN : kCap * std::tanh(0.5 * x[row][i] / kCap), 12 * kUlp * kCap};
  });
}

OP_TEST(logits_are_scaled_without_a_cap_too) {
  const Values x = random_values(DType::Float32, 3, 2, 1040);
  const Rows logits = device.input(DType::Float32, x);
  device.backend().cap_logits(logits, 0.25F, 0);
  expect_close("logits", device.read(logits), [&](int row, int i) { return Bounded{x[row][i] / 4}; });
}

OP_TEST(values_are_multiplied_by_their_gates) {
  const Values x = random_values(device.activations(), 4, 3, 1040);
  const Values gates = random_values(device.activations(), 5, 3, 1040);
  for (const bool sigmoid : {false, true}) {
    const Rows values = device.input(device.activations(), x);
    device.backend().gate({.sigmoid = sigmoid, .scale = 0.75F}, device.input(device.activations(), gates), values);
    expect_close("gated", device.read(values), [&](int row, int i) {
      // The exponential has up to 4 ulp, and an addition and a division follow.
      const Bounded gate =
          sigmoid ? Bounded{1 / (1 + std::exp(-1.0 * gates[row][i])), 8 * kUlp} : Bounded{gates[row][i]};
      return stored_as(values.dtype, Bounded{x[row][i]} * Bounded{0.75} * gate);
    });
  }
}

// A GPU takes 128 pages a launch, and 16 KiB a block.
OP_TEST(pages_are_copied_whole) {
  constexpr int kPages = 130;
  const Values x = random_values(DType::Float32, 6, kPages, 4112);
  const Rows from = device.input(DType::Float32, x);
  const Rows to = device.output(DType::Float32, kPages, x.columns);
  std::vector<std::byte*> addresses;
  std::vector<PageCopy> copies;
  for (int page = 0; page < kPages; ++page) {
    addresses.insert(addresses.end(), {from.at(page, 0), to.at(kPages - 1 - page, 0)});
    copies.push_back({2 * page, 2 * page + 1});
  }
  device.backend().copy_pages(copies, addresses, sizeof(float) * x.columns);
  expect_close("pages", device.read(to), [&](int page, int i) { return Bounded{x[kPages - 1 - page][i]}; });
}

OP_TEST(select_outputs_copies_their_rows) {
  constexpr int kChosen[] = {0, 3, 4, 8};
  Batch batch = make_batch({{.positions = {0, 9}}});
  for (const int row : kChosen) batch.outputs.emplace_back().row = row;
  for (const int width : {16, 2064}) {
    const Values x = random_values(device.activations(), 21, 9, width);
    const Rows in = device.input(device.activations(), x);
    const Rows out = device.output(device.activations(), std::size(kChosen), width);
    device.run(batch, [&](const Step& step) { device.backend().select_outputs(step, in, out); });
    expect_close("rows", device.read(out), [&](int row, int column) { return Bounded{x[kChosen[row]][column]}; });
  }
}

}  // namespace
}  // namespace shardwise::op_tests
