// What only a GPU does for hundreds of rows. The shapes are for Hopper's 132 multiprocessors.

#include "norms.hpp"
#include "products.hpp"

namespace shardwise::op_tests {
namespace {

// The last has one scale for a row. Its coarse products have random signs, so even a whole row's sum within 13 bits.
const PartFormat kPersistentFormats[] = {
    WeightFormat::Dense, kFp8Inputs, {{WeightFormat::Fp8, 256, true}, 192}, {{WeightFormat::Fp8, 0, true}, 0}};

bool has_persistent_products(const Target& target) {
  return target.kernels == "sm_90" && target.dtype != DType::Float32;
}

/// Leaves of 64 inputs in each run, but for the last, which takes the rest.
SumOrder whole_slabs(int inputs, bool parallel) {
  SumOrder order{.parts = {{0, kLeaves}}, .leaf_count = kLeaves, .part_count = 1};
  const int runs = parallel ? 2 * kLeaves : kLeaves;
  for (int i = 0; i < runs; ++i)
    order.leaves[i % kLeaves].runs[i / kLeaves] = {64 * i, i + 1 < runs ? 64 * i + 64 : inputs};
  return order;
}

// Several tiles for each block, two strips of tokens, and a last cluster whose second block has no outputs.
OP_TEST(blocks_take_one_tile_after_another) {
  constexpr int kRows = 2100;
  constexpr int kOutputs = 2128;
  if (!has_persistent_products(device.target())) return;
  for (const PartFormat format : kPersistentFormats) {
    for (const bool gated : {false, true}) {
      const Device::Scope scope(device);
      const Product product(device, format, Grain::Coarse, 656,
                            {.outputs = kOutputs,
                             .biased = true,
                             .activation = gated ? Activation::Silu : Activation::None,
                             .gated = gated});
      const Rows in = device.input(device.activations(), product.inputs(kRows));
      for (const DType type : {DType::Float32, device.activations()}) {
        const Rows out = device.output(type, kRows, kOutputs);
        const Expected answers = product.answers(type);
        device.backend().linear(in, product.layer(), out);
        expect_close(str_cat(format.name(), gated ? ", gated" : "", ", to ", name_of(type)), device.read(out),
                     [&](int row, int column) { return Product::answer(answers, row, column); });
      }
    }
  }
}

OP_TEST(a_tile_has_any_number_of_tokens) {
  constexpr int kOutputs = 144;
  const Target& target = device.target();
  if (!has_persistent_products(target)) return;
  const int most = target.reproducible ? 128 : 256;
  std::vector<ExpertTile> tiles;
  std::vector<int> expert_of;
  for (int count = 1; count <= most; count += 15) {
    tiles.push_back({count % 3, static_cast<int>(expert_of.size()), count});
    expert_of.resize(expert_of.size() + count, count % 3);
  }
  tiles.resize(tiles.size() + 2);
  for (const PartFormat format : kPersistentFormats) {
    const Product product(device, format, Grain::Coarse, 528, {.outputs = kOutputs, .biased = true, .experts = 3});
    const Rows in = device.input(device.activations(), product.inputs(static_cast<int>(expert_of.size())));
    const Rows out = device.output(DType::Float32, in.count, kOutputs);
    Linear layer = product.layer();
    layer.tiles = {device.array(tiles), static_cast<int>(tiles.size()), most};
    device.backend().linear(in, layer, out);
    const Expected answers = product.answers(DType::Float32);
    expect_close(format.name(), device.read(out),
                 [&](int row, int column) { return Product::answer(answers, row, column, expert_of[row]); });
  }
}

OP_TEST(experts_may_have_more_tiles_than_a_grid_has_rows) {
  constexpr int kOutputs = 4112;
  constexpr int kTiles = 1100;  // Of 64 tokens, each with 65 tiles of outputs.
  if (!has_persistent_products(device.target())) return;
  std::vector<ExpertTile> tiles(kTiles);
  for (int row = 0; row < kTiles / 100; ++row) tiles[100 * row + 99] = {row % 3, row, 1};
  const Product product(device, WeightFormat::Int8, Grain::Coarse, 528, {.outputs = kOutputs, .experts = 3});
  const Rows in = device.input(device.activations(), product.inputs(kTiles / 100));
  const Rows out = device.output(DType::Float32, in.count, kOutputs);
  Linear layer = product.layer();
  layer.tiles = {device.array(tiles), kTiles, 64};
  device.backend().linear(in, layer, out);
  const Expected answers = product.answers(DType::Float32);
  expect_close("results", device.read(out),
               [&](int row, int column) { return Product::answer(answers, row, column, row % 3); });
}

OP_TEST(many_reproducible_rows_have_the_bits_of_few) {
  constexpr int kInputs = 1104;
  constexpr int kOutputs = 4112;
  if (!device.target().on_gpu || !device.target().reproducible) return;
  for (const bool has_two_runs : {false, true}) {
    const Product product(device, WeightFormat::Dense, Grain::Fine, kInputs,
                          {.outputs = kOutputs, .biased = !has_two_runs});
    const Rows in = device.input(device.activations(), product.inputs(700));
    const auto results = [&](int rows) {
      const Rows out = device.output(DType::Float32, rows, kOutputs);
      has_two_runs
          ? device.backend().linear_partials(in.rows(0, rows), product.layer(), whole_slabs(kInputs, true), {out})
          : device.backend().linear(in.rows(0, rows), product.layer(), out);
      return device.read(out);
    };
    expect_equal(has_two_runs ? "leaves of two runs" : "leaves of one run", results(in.count),
                 repeated(results(Product::kInputPeriod), in.count));
  }
}

OP_TEST(a_product_is_added_to_the_residual_or_leaves_it_alone) {
  constexpr int kInputs = 528;
  constexpr int kOutputs = 2128;
  const Target& target = device.target();
  const Values before = repeated(random_values(DType::Float32, 60, 7, kOutputs), target.on_gpu ? 1190 : 7);
  for (const PartFormat format : kPersistentFormats) {
    const Device::Scope scope(device);
    const Product product(device, format, Grain::Coarse, kInputs, {.outputs = kOutputs, .biased = true});
    const Rows in = device.input(device.activations(), product.inputs(before.rows));
    const Rows sums = device.input(DType::Float32, before);
    const bool adds = device.backend().add_linear(in, product.layer(), whole_slabs(kInputs, false), sums);
    EXPECT_EQ(adds, has_persistent_products(target) && (!target.reproducible || format.codes == WeightFormat::Dense));
    const Expected answers = product.answers(DType::Float32);
    expect_close(format.name(), device.read(sums), [&](int row, int column) {
      const Bounded old{before[row][column]};
      return adds ? old + Product::answer(answers, row, column) : old;
    });
  }
}

OP_TEST(many_rows_are_added_and_normed) {
  constexpr int kRows = 130;
  if (!device.target().on_gpu) return;
  for (const int width : {10, 2050, 8192}) {
    for (const NormOptions options : {NormOptions{.kind = NormKind::Layer, .biased = true}, NormOptions{.offset = 1}}) {
      for (const int parts : {0, 1}) {
        const Device::Scope scope(device);
        const Values x = lopsided_values(DType::Float32, 61, kRows, width);
        const Values terms = random_values(DType::Float32, 62, kRows, width);
        const Values bias = random_values(device.activations(), 63, 1, width);
        const ReferenceNorm norm(device.activations(), options, width, 10);
        const Rows residual = device.input(DType::Float32, x);
        const Rows normed = device.output(device.activations(), kRows, x.columns);
        device.collective().all_reduce_add_norm(
            {device.input(DType::Float32, terms), parts},
            {.residual = residual, .normed = normed, .norm = norm.upload(device), .biases = {device.vector(bias)}});
        Expected expected(kRows, x.columns, [&](int row, int column) {
          const Bounded old{x[row][column]};
          return parts > 0 ? old + (Bounded{terms[row][column]} + Bounded{bias[0][column]}) : old;
        });
        expect_close("residual", device.read(residual), expected);
        for (int row = 0; row < kRows; ++row) norm.apply(expected[row]);
        expect_stored("normed", device, normed, expected);
      }
    }
  }
}

// The norm leaves its rows in fp8 too, but only a product that follows at once may take those.
OP_TEST(a_product_that_follows_a_norm_rounds_its_inputs_as_any_other) {
  constexpr int kRows = 130;
  constexpr int kWidth = 400;
  if (!device.target().on_gpu) return;
  const Product product(device, kFp8Inputs, Grain::Fine, kWidth, {.outputs = 80});
  const Rows normed = device.output(device.activations(), kRows, kWidth);
  const ResidualUpdate update{
      .residual = device.input(DType::Float32, random_values(DType::Float32, 64, kRows, kWidth)),
      .normed = normed,
      .norm = ReferenceNorm(device.activations(), NormOptions{}, kWidth, 10).upload(device)};
  const Rows factors = device.input(device.activations(), random_values(device.activations(), 65, kRows, kWidth));
  const Rows first = device.output(DType::Float32, kRows, 80);
  const Rows second = device.output(DType::Float32, kRows, 80);
  for (const bool is_changed : {false, true}) {
    device.backend().normalize(update);
    if (is_changed) device.backend().gate({}, factors, normed);
    device.backend().linear(normed, product.layer(), first);
    device.backend().linear(normed, product.layer(), second);
    expect_equal("results", device.read(first), device.read(second));
  }
}

}  // namespace
}  // namespace shardwise::op_tests
