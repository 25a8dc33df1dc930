// What a GPU fuses into the products of a lone row. The shapes are for Hopper's 132 multiprocessors.

#include "norms.hpp"
#include "products.hpp"

namespace shardwise::op_tests {
namespace {

OP_TEST(a_lone_row_is_added_to_the_residual_or_leaves_it_alone) {
  constexpr int kOutputs = 208;
  const Target& target = device.target();
  const bool fuses =
      target.on_gpu && target.kernels >= "sm_80" && target.dtype != DType::Float32 && !target.reproducible;
  const Values before = random_values(DType::Float32, 70, 1, kOutputs);
  for (const int inputs : {16, 1296, 2576}) {
    const Device::Scope scope(device);
    const Product product(device, WeightFormat::Dense, Grain::Coarse, inputs, {.outputs = kOutputs, .biased = true});
    const Rows sums = device.input(DType::Float32, before);
    const bool adds = device.backend().add_linear(device.input(device.activations(), product.inputs(1)),
                                                  product.layer(), make_order(inputs, {kLeaves}, false), sums);
    EXPECT_EQ(adds, fuses);
    const Expected answers = product.answers(DType::Float32);
    expect_close("residual", device.read(sums), [&](int row, int column) {
      const Bounded old{before[row][column]};
      return adds ? old + Product::answer(answers, row, column) : old;
    });
  }
}

void check_norm_and_product(Device& device, PartFormat format, int width, int outputs, NormOptions options) {
  const Device::Scope scope(device);
  const Values x = lopsided_values(DType::Float32, 71, 1, width);
  const Weights weights(device, format, Grain::Fine, Product::kWeightPeriod, x.columns);
  const Linear layer{.weight = weights.pack(outputs)};
  const ReferenceNorm norm(device.activations(), options, width, 10);
  const ResidualUpdate update{.residual = device.input(DType::Float32, x),
                              .normed = device.output(device.activations(), 1, x.columns),
                              .norm = norm.upload(device),
                              .feeds_linear = true};
  const Rows out = device.output(DType::Float32, 1, outputs);
  device.backend().normalize(update);
  device.backend().linear(update.normed, layer, out);

  Expected expected = exactly(x);
  norm.apply(expected[0]);
  expect_stored("normed", device, update.normed, expected);
  expect_equal("residual", device.read(update.residual), x);
  const Values normed = device.read(update.normed);
  const Leaf all{.runs = {{0, x.columns}}};
  const Expected answers(1, Product::kWeightPeriod,
                         [&](int, int column) { return weights.dot(normed[0], column, {&all, 1}); });
  expect_close("product", device.read(out), [&](int, int column) { return Product::answer(answers, 0, column); });
}

// A row of 2,050 is too wide for one kernel, and no quantised matrix has one.
OP_TEST(a_product_takes_over_the_norm_of_a_lone_row) {
  if (!device.target().on_gpu) return;
  for (const NormOptions options : {NormOptions{.kind = NormKind::Layer, .biased = true}, NormOptions{.offset = 1}}) {
    for (const int width : {10, 1100, 2048, 2050}) {
      for (const int outputs : {48, 4400}) {
        SCOPED_TRACE(str_cat(width, " inputs and ", outputs, " outputs"));
        check_norm_and_product(device, WeightFormat::Dense, width, outputs, options);
      }
    }
    check_norm_and_product(device, WeightFormat::Int8, 250, 48, options);
  }
}

}  // namespace
}  // namespace shardwise::op_tests
