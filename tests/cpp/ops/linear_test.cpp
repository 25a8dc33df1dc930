#include <algorithm>
#include <iterator>

#include "products.hpp"

namespace shardwise::op_tests {
namespace {

constexpr Activation kActivations[] = {Activation::None, Activation::Relu,     Activation::ReluSquared,
                                       Activation::Gelu, Activation::GeluTanh, Activation::QuickGelu,
                                       Activation::Silu};

struct ProductShape {
  int outputs;
  int inputs;
  std::vector<int> rows;  // Rising.
};

/// Row counts on both sides of each switch between kernels, and of each size of tile.
std::vector<ProductShape> shapes_at_every_edge(const Target& target) {
  if (!target.on_gpu) {
    return {{112, 2096, {1, 2, 3, 4, 5, 6, 7, 8, 11, 12, 13, 23, 24, 40}},  // Several blocks of every kernel's inputs.
            {112, 272, {16, 17, 18, 19, 32, 33, 256, 257}},
            {976, 80, {1, 6, 7, 33, 150}}};  // Enough outputs to cut tasks in other ways.
  }
  const std::vector rows{1, 2, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 96, 97, 128, 129, 192, 193, 224, 225, 256, 257};
  // Widths choose kernels too. These are for 132 multiprocessors.
  return {{80, 1104, rows},                                   // Deep small-M blocks, and clusters of 8.
          {2064, 2096, {1, 16, 17, 64, 65, 200, 257, 1100}},  // Clusters of 4 and 2, and two strips of tokens.
          {2128, 2096, {1}},                                  // A lone row, in several rounds of each of its depths.
          {48, 4208, {1}},
          {8528, 528, rows}};  // blocked_gemm, large tiles, and a last round of those that goes to clusters.
}

/// One row count for each kernel that has code of its own for what follows the sums.
ProductShape shape_for_every_epilogue(const Target& target) {
  return target.on_gpu ? ProductShape{2064, 272, {1, 7, 12, 30, 100, 270, 1190}} : ProductShape{80, 144, {1, 7, 40}};
}

void check_linear(Device& device, PartFormat format, const ProductShape& shape, LayerOptions options, DType out_type) {
  const Device::Scope scope(device);
  options.outputs = shape.outputs;
  const Product product(device, format, Grain::Coarse, shape.inputs, options);
  const Expected answers = product.answers(out_type);
  const Rows in = device.input(device.activations(), product.inputs(shape.rows.back()));
  for (const int rows : shape.rows) {
    const Device::Scope inner(device);
    const Rows out = device.output(out_type, rows, shape.outputs);
    device.backend().linear(in.rows(0, rows), product.layer(), out);
    expect_close(
        str_cat(format.name(), ", ", shape.inputs, " inputs, activation ", static_cast<int>(options.activation),
                options.gated ? ", gated" : "", options.biased ? ", biased" : "", ", to ", name_of(out_type)),
        device.read(out), [&](int row, int column) { return Product::answer(answers, row, column); });
  }
}

/// The parts, one below the other.
Values partial_sums(Device& device, Rows in, const Linear& layer, const SumOrder& order) {
  const Device::Scope scope(device);
  const Rows out = device.output(DType::Float32, order.part_count * in.count, layer.outputs());
  device.backend().linear_partials(in, layer, order, {out.rows(0, in.count), order.part_count});
  return device.read(out);
}

void check_every_edge(Device& device, PartFormat format) {
  // Quantised weights have tiles of 64 and 128 outputs, and clusters of any size. These widths lie between the others.
  if (device.target().on_gpu && format.codes != WeightFormat::Dense) {
    check_linear(device, format, {4304, 656, {8, 9, 17, 33, 64, 65, 128, 129, 256, 257, 530}}, {}, DType::Float32);
    for (const int outputs : {3712, 4992, 6016, 7040})  // Clusters of 7, 5, 4 and 3, and a lone row's larger blocks.
      check_linear(device, format, {outputs, 656, {1, 16, 40}}, {}, DType::Float32);
    check_linear(device, format, {4304, 912, {129, 256}}, {}, DType::Float32);  // Large tiles in threes.
    check_linear(device, format, {131088, 80, {1}}, {}, DType::Float32);  // A lone row's largest blocks, in two waves.
  }
  for (const ProductShape& shape : shapes_at_every_edge(device.target()))
    check_linear(device, format, shape, {}, DType::Float32);
}

OP_TEST(dense_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::Dense); }
OP_TEST(int8_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::Int8); }
OP_TEST(int4_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::Int4); }
OP_TEST(fp8_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::Fp8); }
OP_TEST(fp8_inputs_linear_sums_each_input_once) { check_every_edge(device, kFp8Inputs); }
OP_TEST(affine_int8_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::AffineInt8); }
OP_TEST(affine_int4_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::AffineInt4); }
OP_TEST(nvfp4_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::Nvfp4); }
OP_TEST(mxfp4_linear_sums_each_input_once) { check_every_edge(device, WeightFormat::Mxfp4); }

std::vector<PartFormat> every_kind_of_group() {
  std::vector<PartFormat> formats;
  for (const PartFormat codes : {PartFormat(WeightFormat::Fp8), kFp8Inputs, PartFormat(WeightFormat::AffineInt8),
                                 PartFormat(WeightFormat::AffineInt4)}) {
    for (const auto& [group, lead] : {std::pair{0, 0}, {32, 0}, {64, 0}, {128, 64}, {256, 0}, {256, 128}, {256, 192}}) {
      const MatrixFormat format(codes.codes, group, codes.fp8_inputs);
      if (format.is_valid()) formats.emplace_back(format, lead);
    }
  }
  return formats;
}

OP_TEST(each_input_has_the_scale_of_its_group) {
  const ProductShape shape =
      device.target().on_gpu ? ProductShape{336, 592, {1, 9, 17, 33, 65, 129, 257}} : ProductShape{80, 336, {1, 7, 25}};
  const SumOrder order = make_order(shape.inputs, {4}, true);
  for (const PartFormat format : every_kind_of_group()) {
    const Device::Scope scope(device);
    const Product product(device, format, Grain::Coarse, shape.inputs, {.outputs = shape.outputs});
    const Rows in = device.input(device.activations(), product.inputs(shape.rows.back()));
    const Expected answers = product.answers(order, 0);
    const auto answer = [&](int row, int column) { return Product::answer(answers, row, column); };
    for (const int rows : shape.rows) {
      const Rows out = device.output(DType::Float32, rows, shape.outputs);
      device.backend().linear(in.rows(0, rows), product.layer(), out);
      expect_close(format.name(), device.read(out), answer);
      expect_close(format.name() + ", by leaves", partial_sums(device, in.rows(0, rows), product.layer(), order),
                   answer);
    }
  }
}

OP_TEST(linear_applies_bias_activation_and_gate) {
  const ProductShape shape = shape_for_every_epilogue(device.target());
  for (int index = 0; index < std::ssize(kActivations); ++index) {
    for (const bool gated : {false, true}) {
      check_linear(device, WeightFormat::Dense, shape,
                   {.biased = !gated || index % 2 == 0, .activation = kActivations[index], .gated = gated},
                   device.activations());
    }
  }
  check_linear(device, WeightFormat::Dense, shape, {.activation = Activation::Relu}, device.activations());

  check_linear(device, WeightFormat::Dense, shape,
               {.biased = true, .activation = Activation::QuickGelu, .gated = true, .gate_limit = 0.25F},
               device.activations());

  const LayerOptions swiglu{.biased = true, .activation = Activation::Silu, .gated = true};
  for (const PartFormat format : formats_for_coarse_inputs()) {
    check_linear(device, format, shape, {.biased = true}, DType::Float32);
    if (format.codes != WeightFormat::Dense) check_linear(device, format, shape, swiglu, device.activations());
  }
  // More weights than are expanded at once.
  if (!device.target().on_gpu) return;
  check_linear(device, WeightFormat::Int4, {2112, 4112, {40}}, swiglu, device.activations());
  check_linear(device, WeightFormat::AffineInt4, {2112, 4112, {40, 270}}, swiglu, device.activations());
}

// With inputs of zero, the biases are the activation's arguments.
OP_TEST(activations_are_right_to_float32_far_from_zero) {
  constexpr int kCount = 4096;
  const Values arguments(1, kCount, [&](int, int i) {
    return round_to(device.activations(), std::sinh((i - 2048) / 200.0));  // Out to 14,000.
  });
  Linear layer{.weight = Weights(device, WeightFormat::Dense, Grain::Coarse, 1, kTile).pack(kCount),
               .bias = device.vector(arguments)};
  const Rows in = device.input(device.activations(), Values(1, kTile));
  for (const Activation activation : kActivations) {
    const Rows out = device.output(DType::Float32, 1, kCount);
    layer.activation = activation;
    device.backend().linear(in, layer, out);
    expect_close(str_cat("activation ", static_cast<int>(activation)), device.read(out),
                 [&](int, int i) { return stored_as(DType::Float32, activate(activation, {arguments[0][i]})); });
  }
}

// Each row picks one input, so a result is a single product, and its bound is too tight for a lost bit.
OP_TEST(every_code_and_every_bit_of_a_weight_counts) {
  constexpr int kInputs = 80;
  constexpr int kOutputs = 256;
  for (const PartFormat format : formats_for_coarse_inputs()) {
    const Device::Scope scope(device);
    const Values factors = random_values(operand_dtype(device.target(), format.codes), 8, 1, kInputs);
    const Values x(kInputs, kInputs, [&](int row, int k) {
      if (row != k) return 0.0F;
      return format.fp8_inputs ? std::round(16 * factors[0][k]) / 16 : factors[0][k];  // E4M3 holds four bits.
    });
    const Rows in = device.input(device.activations(), repeated(x, 4 * kInputs));
    const Weights weights(device, format, Grain::Extreme, kOutputs, kInputs);
    const Linear layer{.weight = weights.pack(kOutputs)};
    const Expected answers(kInputs, kOutputs, [&](int row, int column) {
      const Leaf own{.runs = {{row, row + 1}}};
      return weights.dot(x[row], column, {&own, 1});
    });
    for (const int rows : {1, 4, 16, 40, 4 * kInputs}) {
      const Rows out = device.output(DType::Float32, std::max(rows, kInputs), kOutputs);
      for (int first = 0; first < out.count; first += rows)
        device.backend().linear(in.rows(first, rows), layer, out.rows(first, rows));
      expect_close(str_cat(format.name(), ", ", rows, " rows at once"), device.read(out),
                   [&](int row, int column) { return answers[row % kInputs][column]; });
    }
  }
}

// Spans differ in size by far more than a byte's range, so one that took another's scale would be lost.
OP_TEST(inputs_are_rounded_by_their_own_span_and_keep_a_nan) {
  constexpr int kInputs = 336;
  constexpr int kOutputs = 80;
  const Values random = random_values(device.target().dtype, 3, 40, kInputs);
  Values x(random.rows, kInputs, [&](int row, int k) {
    return random[row][k] * (k / kBlockInputs == row % 6 ? 1 : 0x1p-10F) * (k / kBlockInputs == (row + 1) % 6 ? 0 : 1);
  });
  x[2][kInputs - 1] = NAN;
  for (const PartFormat format : kFormats) {
    if (!may_take_bytes(device.target(), format.codes)) continue;
    const Device::Scope scope(device);
    const Rows in = device.input(device.activations(), x);
    const Weights weights(device, format, Grain::Fine, kOutputs, kInputs);
    const Linear layer{.weight = weights.pack(kOutputs)};
    const Leaf all{.runs = {{0, kInputs}}};
    for (const int rows : {1, 2, 3, 4, 5, 13, 40}) {
      const Rows out = device.output(DType::Float32, rows, kOutputs);
      device.backend().linear(in.rows(0, rows), layer, out);
      expect_close(str_cat(format.name(), ", ", rows, " rows"), device.read(out), [&](int row, int column) {
        Bounded sum = weights.dot(x[row], column, {&all, 1});
        for (int k = 0; k < kInputs; ++k)  // Half a step of a byte, or of bfloat16.
          sum.error += std::abs(weights.values()[column][k]) * (k / kBlockInputs == row % 6 ? 1 : 0x1p-10) / 254;
        return sum;
      });
    }
  }
}

void check_parts(Device& device, PartFormat format, const Product& product, Rows in, const SumOrder& order,
                 const std::vector<int>& row_counts) {
  std::vector<Expected> answers(order.part_count);
  for (int part = 0; part < order.part_count; ++part) answers[part] = product.answers(order, part);
  for (const int rows : row_counts) {
    expect_close(str_cat(format.name(), ", ", order.leaf_count, " leaves, ", rows, " rows"),
                 partial_sums(device, in.rows(0, rows), product.layer(), order),
                 [&](int row, int column) { return Product::answer(answers[row / rows], row % rows, column); });
  }
}

OP_TEST(each_part_sums_its_own_leaves) {
  const ProductShape shape =
      device.target().on_gpu ? ProductShape{2064, 1104, {1, 8, 9, 17, 70, 270}} : ProductShape{80, 400, {2, 20, 40}};
  for (const PartFormat format : formats_for_coarse_inputs()) {
    const Device::Scope scope(device);
    const Product product(device, format, Grain::Coarse, shape.inputs, {.outputs = shape.outputs});
    const Rows in = device.input(device.activations(), product.inputs(shape.rows.back()));
    for (const std::vector<int>& parts : std::vector<std::vector<int>>{{8}, {2}, {1}, {1, 2, 4}, {2, 1, 1}}) {
      if (parts.size() > 1 && !takes_parts(device.target())) continue;
      check_parts(device, format, product, in, make_order(shape.inputs, parts, parts.front() > 1), shape.rows);
    }
  }
}

// Expanded weights take slabs from the first of these row counts on, and bfloat16 weights from the third.
OP_TEST(many_inputs_are_summed_in_slabs) {
  if (!takes_slabs(device.target())) return;
  const ProductShape shape{592, 4112, {128, 150, 256, 512}};
  std::vector<PartFormat> formats = every_kind_of_group();
  std::ranges::copy(formats_for_coarse_inputs(), std::back_inserter(formats));
  for (const PartFormat format : formats) {
    check_linear(device, format, shape, {.biased = true, .activation = Activation::Silu, .gated = true},
                 device.activations());
    const Device::Scope scope(device);
    const Product product(device, format, Grain::Coarse, shape.inputs, {.outputs = shape.outputs});
    constexpr int kRows = 256;
    const Rows in = device.input(device.activations(), product.inputs(kRows));
    check_parts(device, format, product, in, make_order(shape.inputs, {2, 1, 1}, true), {kRows});
  }
}

OP_TEST(a_rank_without_inputs_gives_zeros) {
  const Linear layer{.weight = {.dtype = device.target().dtype, .outputs = 48}};
  for (const int rows : {1, 40}) {
    const Rows in = device.output(device.activations(), rows, 0);
    expect_equal("sums", partial_sums(device, in, layer, make_order(0, {2}, false)), Values(rows, 48));
  }
}

/// With `reproducible`, the sums of any batch have the bits of the tree over leaves that were each summed alone.
void check_order_of_additions(Device& device, const Product& product, Rows in, const SumOrder& order,
                              const std::vector<int>& row_counts) {
  std::vector<Values> leaves;
  for (const Leaf& leaf : order.leaves) {
    const SumOrder alone{.leaves = {leaf}, .parts = {{0, 1}}, .leaf_count = 1, .part_count = 1};
    leaves.push_back(partial_sums(device, in.rows(0, Product::kInputPeriod), product.layer(), alone));
  }
  const Expected bits(Product::kInputPeriod, Product::kWeightPeriod, [&](int row, int column) {
    const auto leaf = [&](int index) { return leaves[index][row][column]; };
    return Bounded{((leaf(0) + leaf(1)) + (leaf(2) + leaf(3))) + ((leaf(4) + leaf(5)) + (leaf(6) + leaf(7)))};
  });
  for (const int rows : row_counts) {
    expect_close("the tree's bits", partial_sums(device, in.rows(0, rows), product.layer(), order),
                 [&](int row, int column) { return Product::answer(bits, row, column); });
  }
}

OP_TEST(rounded_sums_stay_in_bounds_and_reproducible_ones_keep_their_order) {
  const ProductShape shape =
      device.target().on_gpu ? ProductShape{8528, 592, {1, 5, 12, 30, 70, 140}} : ProductShape{80, 592, {1, 5, 13, 40}};
  for (const PartFormat format : kFormats) {
    SCOPED_TRACE(format.name());
    const Device::Scope scope(device);
    const Product product(device, format, Grain::Fine, shape.inputs, {.outputs = shape.outputs});
    const Rows in = device.input(device.activations(), product.inputs(shape.rows.back()));
    const SumOrder order = make_order(shape.inputs, {kLeaves}, true);
    const Expected answers = product.answers(order, 0);
    expect_close("sums", partial_sums(device, in, product.layer(), order),
                 [&](int row, int column) { return Product::answer(answers, row, column); });
    if (device.target().reproducible) check_order_of_additions(device, product, in, order, shape.rows);
  }
}

/// A matrix without its first block, which must not hold a whole group.
Matrix without_first_block(Device& device, const Weights& weights, const Matrix& whole) {
  Matrix part = whole;
  part.inputs -= kBlockInputs;
  part.data = device.allocate(part.row_bytes() * part.outputs);
  if (whole.scales.shift != GroupScales::kWholeRow) part.scales.lead += kBlockInputs;
  device.backend().pack(
      [&](int first, StoredRows out) {
        for (int row = 0; row < out.count; ++row) {
          const std::byte* from = weights.stored((first + row) % weights.values().rows) + size_of(part.stored());
          std::copy_n(from, part.row_bytes(), out.at(row, 0));
        }
      },
      part);
  return part;
}

OP_TEST(a_rank_that_starts_inside_a_group_sums_its_leaf_as_a_lone_rank_does) {
  constexpr int kInputs = 592;
  const auto leaf_from = [](int first, int end) {
    return SumOrder{.leaves = {{.runs = {{first, end}}}}, .parts = {{0, 1}}, .leaf_count = 1, .part_count = 1};
  };
  const SumOrder lone = leaf_from(kBlockInputs, kInputs);
  for (const MatrixFormat format : {MatrixFormat{WeightFormat::Fp8, 256, false},
                                    {WeightFormat::AffineInt8, 0, false},
                                    {WeightFormat::AffineInt4},
                                    {WeightFormat::Nvfp4},
                                    {WeightFormat::Mxfp4}}) {
    const Values x = fine_inputs(device.target(), format.codes, 9, 40, kInputs);
    const Rows in = device.input(device.activations(), x);
    const Weights weights(device, {format, 0}, Grain::Fine, Product::kWeightPeriod, kInputs);
    const Matrix whole = weights.pack(48);
    const Matrix part = without_first_block(device, weights, whole);
    for (const int rows : {1, x.rows}) {
      const Values found = partial_sums(device, in.rows(0, rows).columns(kBlockInputs, part.inputs), {.weight = part},
                                        leaf_from(0, part.inputs));
      expect_close(name_of(format.codes), found, [&](int row, int column) {
        return weights.dot(x[row], column % Product::kWeightPeriod, {lone.leaves, 1});
      });
      if (device.target().reproducible)
        expect_equal(name_of(format.codes), found, partial_sums(device, in.rows(0, rows), {.weight = whole}, lone));
    }
  }
}

// Random signs keep sums small. Here every code is as far from its zero point as can be, and every input is the
// largest.
OP_TEST(the_largest_sums_of_a_long_group_do_not_overflow) {
  constexpr int kInputs = 1024;
  constexpr float kScale = 0x1p-9F;
  Matrix matrix{
      .dtype = device.target().dtype, .outputs = kTile, .inputs = kInputs, .format = WeightFormat::AffineInt8};
  matrix.data = device.allocate(matrix.row_bytes() * kTile);
  matrix.scales = {.data = device.array(std::vector(kTile, affine_scale(kScale, 127, 8))), .count = 1};
  device.backend().pack(
      [&](int, StoredRows out) {
        for (int row = 0; row < out.count; ++row) std::fill_n(out.at(row, 0), matrix.row_bytes(), std::byte{0x80});
      },
      matrix);
  for (const int rows : {1, 40}) {
    const Rows out = device.output(DType::Float32, rows, kTile);
    device.backend().linear(device.input(device.activations(), {rows, kInputs, [](int, int) { return 1.0F; }}),
                            {.weight = matrix}, out);
    // The CPU's scale of 1 / 32767 and each block's product and addition round.
    expect_close("sums", device.read(out), [](int, int) {
      constexpr double kSum = 255.0 * kInputs * kScale;
      return Bounded{-kSum, (ceil_div(kInputs, kBlockInputs) + 4) * kUlp * kSum};
    });
  }
}

OP_TEST(unpack_returns_what_was_packed) {
  const size_t several_bands = device.target().on_gpu ? 5 << 20 : 5 << 18;
  for (const PartFormat format : kFormats) {
    const Weights weights(device, format, Grain::Fine, Product::kWeightPeriod, 1104);
    const Matrix matrix = weights.pack(padded(static_cast<int>(several_bands / weights.row_bytes())));
    for (const Range rows : {Range{0, 16}, Range{5, 6}, Range{13, 50}, Range{matrix.outputs - 70, matrix.outputs}}) {
      std::vector<std::byte> bytes(weights.row_bytes() * rows.size());
      device.backend().unpack(matrix, rows.begin, matrix.rows_at(bytes.data(), rows.size()));
      for (int row = rows.begin; row < rows.end; ++row) {
        const std::byte* expected = weights.stored(row % Product::kWeightPeriod);
        ASSERT_TRUE(
            std::equal(expected, expected + weights.row_bytes(), &bytes[weights.row_bytes() * (row - rows.begin)]))
            << format.name() << ", row " << row;
      }
    }
  }
}

void check_head_product(Device& device, int rows, int inputs, int outputs, int turned) {
  constexpr int kHeads = 3;
  const Device::Scope scope(device);
  const Weights weights(device, WeightFormat::Dense, Grain::Coarse, Product::kWeightPeriod, inputs);
  const Values angles(rows, turned, [](int row, int i) { return pick(5, 1, row, i) / 2.0F - 1; });
  const HeadLinear layer{.weight = weights.pack(kHeads * outputs, [](int row) { return row % Product::kWeightPeriod; }),
                         .heads = kHeads,
                         .turned = turned,
                         .rotary_pairs = turned / 2,
                         .rotary_layout = RotaryLayout::Interleaved,
                         .rotary = device.array(angles.cells)};
  const Values x(rows, kHeads * layer.in_stride(), [](int row, int k) { return pick(17, 6, row, k) / 8.0F - 1; });
  const Rows out = device.output(device.activations(), rows, kHeads * layer.out_stride());
  device.backend().multiply_heads(device.input(device.activations(), x), layer, out);
  const Leaf all{{{0, inputs}}};
  expect_close(str_cat(rows, " rows of ", inputs), device.read(out), [&](int row, int column) {
    const int head = column / layer.out_stride();
    const int own = column % layer.out_stride();
    const float* in = x[row] + head * layer.in_stride();
    if (own >= turned)
      return stored_as(out.dtype, weights.dot(in, (head * outputs + own - turned) % Product::kWeightPeriod, {&all, 1}));
    const float* angle = angles[row] + own / 2 * 2;
    return Bounded{in[inputs + own] * angle[0] + (own % 2 == 0 ? -1 : 1) * in[inputs + (own ^ 1)] * angle[1]};
  });
}

// A GPU holds up to 256 or 512 inputs, and takes 16 rows at a time in tiles of 64.
OP_TEST(each_head_has_a_product_of_its_own) {
  check_head_product(device, 1, 192, 512, 64);
  check_head_product(device, 17, 512, 80, 0);
  check_head_product(device, 70, 48, 16, 16);
  check_head_product(device, 260, 272, 48, 0);
}

}  // namespace
}  // namespace shardwise::op_tests
