// Products whose inputs may be rounded to E4M3.

#include <algorithm>

#include "products.hpp"

namespace shardwise::op_tests {
namespace {

constexpr int kFp8Width = 400;

bool may_round_inputs(const Target& target, int rows) {
  return target.on_gpu && target.kernels != "sm_60" && target.dtype != DType::Float32 && !target.reproducible &&
         rows > 16;
}

std::vector<int> fp8_row_counts(const Target& target) {
  return target.on_gpu ? std::vector{16, 17, 33, 65, 129, 300} : std::vector{5, 40};
}

/// Rounds a row to E4M3, under the power of two that takes its largest size into (224, 448].
void round_row_to_e4m3(std::span<float> row) {
  double largest = 0;
  for (const float value : row) largest = std::max<double>(largest, std::abs(value));
  double factor = 0x1p-20;
  while (largest > 0 && largest * factor <= 224) factor *= 2;
  for (float& value : row) {
    const double step = std::ldexp(1.0, std::max(std::ilogb(value * factor), -6) - 3);
    value = static_cast<float>(std::nearbyint(value * factor / step) * step / factor);
  }
}

int exponent_of_row(int row) { return row % Product::kInputPeriod * 5 % 21 - 8; }

/// Rows within 1, which the type holds when they are multiplied by 2^exponent_of_row. Odd ones have few inputs, so
/// their bounds are tight. Some of their inputs are subnormal in E4M3.
Values unit_rows(DType dtype) {
  const Values fine = random_values(dtype, 40, Product::kInputPeriod, kFp8Width);
  return {fine.rows, kFp8Width, [&](int row, int k) {
            if (row % 2 == 1 && (k + 7 * row) % 100 != 0) return 0.0F;
            const int exponent = exponent_of_row(row);
            const int shrink = row % 4 == 1 && k >= 100 ? 14 : 0;
            return std::ldexp(round_to(dtype, std::ldexp(fine[row][k], exponent - shrink)), -exponent);
          }};
}

Expected fp8_answers(const Weights& weights, Values x, std::span<const Leaf> leaves, bool rounds) {
  for (int row = 0; rounds && row < x.rows; ++row) round_row_to_e4m3({x[row], x[row] + x.columns});
  return {x.rows, Product::kWeightPeriod, [&](int row, int column) {
            Bounded sum = weights.dot(x[row], column, leaves);
            double size = 0;
            int terms = 0;
            for (int k = 0; rounds && k < x.columns; ++k) {
              size += std::abs(x[row][k] * weights.values()[column][k]);
              terms += x[row][k] != 0 ? 1 : 0;
            }
            // In a run of 128 inputs, each term is cut to 13 bits of the sum, and so is the sum after every 32.
            sum.error += (std::min(terms, 128) + 4) * 0x1p-13 * size;
            const int exponent = exponent_of_row(row);
            return Bounded{std::ldexp(sum.value, exponent), std::ldexp(sum.error, exponent)};
          }};
}

double distance_from(const Expected& answers, const Values& found) {
  double distance = 0;
  for (int row = 0; row < found.rows; ++row) {
    for (int column = 0; column < Product::kWeightPeriod; ++column)
      distance += std::abs(found[row][column] - Product::answer(answers, row, column).value);
  }
  return distance;
}

OP_TEST(fp8_inputs_are_kept_or_rounded_to_the_nearest_under_their_rows_scale) {
  const Target& target = device.target();
  const std::vector<int> row_counts = fp8_row_counts(target);
  const Values units = unit_rows(target.dtype);
  const Rows in =
      device.input(device.activations(), {row_counts.back(), kFp8Width, [&](int row, int k) {
                                            return std::ldexp(units[row % units.rows][k], exponent_of_row(row));
                                          }});
  const Leaf all{.runs = {{0, kFp8Width}}};
  for (const PartFormat format : {kFp8Inputs, PartFormat{{WeightFormat::Fp8, 0, true}, 0}}) {
    const Weights weights(device, format, Grain::Fine, Product::kWeightPeriod, kFp8Width);
    const Linear layer{.weight = weights.pack(target.on_gpu ? 2064 : 48)};
    const Expected kept = fp8_answers(weights, units, {&all, 1}, false);
    const Expected rounded = target.on_gpu ? fp8_answers(weights, units, {&all, 1}, true) : kept;
    for (const int rows : row_counts) {
      const Rows out = device.output(DType::Float32, rows, layer.outputs());
      device.backend().linear(in.rows(0, rows), layer, out);
      const Values found = device.read(out);
      const bool rounds = may_round_inputs(target, rows) && distance_from(rounded, found) < distance_from(kept, found);
      expect_close(str_cat(format.name(), rounds ? ", rounded" : ", kept"), found,
                   [&](int row, int column) { return Product::answer(rounds ? rounded : kept, row, column); });
    }
  }
}

// With one scale for a row of weights, Hopper sums all of it in the tensor cores' 13 bits. Errors add in squares, so
// one that is a quarter of the rounding's adds 3% to that. The shapes are for each kernel.
OP_TEST(summing_a_whole_row_in_fp8_errs_much_less_than_rounding_its_inputs) {
  constexpr int kInputs = 14'352;
  const Target& target = device.target();
  if (target.kernels != "sm_90" || !may_round_inputs(target, INT32_MAX)) return;
  const Weights weights(device, {{WeightFormat::Fp8, 0, true}, 0}, Grain::Fine, Product::kWeightPeriod, kInputs);
  const Values given = random_values(target.dtype, 41, Product::kInputPeriod, kInputs);
  Values rounded = given;
  for (int row = 0; row < rounded.rows; ++row) round_row_to_e4m3({rounded[row], rounded[row] + kInputs});
  const Leaf all{.runs = {{0, kInputs}}};
  const auto products = [&](const Values& x) {
    return Expected(x.rows, Product::kWeightPeriod,
                    [&](int row, int column) { return weights.dot(x[row], column, {&all, 1}); });
  };
  const Expected exact = products(given);
  const Expected of_rounded = products(rounded);
  const Rows in = device.input(device.activations(), repeated(given, 1100));
  for (const auto& [rows, outputs] : {std::pair{100, 144}, {190, 11'280}, {250, 11'280}, {300, 8208}, {1100, 4112}}) {
    const Device::Scope scope(device);
    const Rows out = device.output(DType::Float32, rows, outputs);
    device.backend().linear(in.rows(0, rows), {.weight = weights.pack(outputs)}, out);
    const Values found = device.read(out);
    double summing = 0;
    double rounding = 0;
    for (int i = 0; i < rows * outputs; ++i) {
      const double value = Product::answer(of_rounded, i / outputs, i % outputs).value;
      summing += std::pow(found.cells[i] - value, 2);
      rounding += std::pow(Product::answer(exact, i / outputs, i % outputs).value - value, 2);
    }

    EXPECT_LT(std::sqrt(summing / rounding), 0.25) << rows << " rows";
  }
}

OP_TEST(fp8_inputs_of_a_row_do_not_depend_on_other_rows) {
  constexpr float kFactors[] = {1, 0x1p15F, 1, 0, NAN};
  const Product product(device, kFp8Inputs, Grain::Fine, kFp8Width, {.outputs = device.target().on_gpu ? 2064 : 48});
  const auto multiply = [&](const Values& x) {
    const Device::Scope scope(device);
    const Rows out = device.output(DType::Float32, x.rows, product.layer().outputs());
    device.backend().linear(device.input(device.activations(), x), product.layer(), out);
    return device.read(out);
  };
  const auto scaled = [&](const Values& values) {
    return Values(values.rows, values.columns,
                  [&](int row, int column) { return values[row][column] * kFactors[row % std::size(kFactors)]; });
  };
  for (const int rows : fp8_row_counts(device.target())) {
    const Values x = product.inputs(rows);
    const Values plain = multiply(x);
    ASSERT_TRUE(std::ranges::all_of(plain.cells, [](float sum) { return std::isfinite(sum); }));
    expect_equal("beside huge, zero and NaN rows", multiply(scaled(x)), scaled(plain));
  }
}

}  // namespace
}  // namespace shardwise::op_tests
