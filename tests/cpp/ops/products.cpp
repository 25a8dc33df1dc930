#include "products.hpp"

#include <algorithm>
#include <numbers>

namespace shardwise::op_tests {
namespace {

/// Multiplying by an odd number permutes the 256 codes. Four bits take the upper ones.
int code_at(int bits, int row, int column) {
  const int byte = (row * (2 * pick(128, 1, 0, column) + 1) + pick(256, 2, 0, column)) % 256;
  return (byte >> (8 - bits)) - (1 << (bits - 1));
}

/// It keeps weights within 1/2.
float scale_at(int bits, Grain grain, int row, int group) {
  constexpr float kCoarse[] = {1, -0.5F, 0.25F};
  const float factor = grain == Grain::Fine ? static_cast<float>(128 + pick(128, 3, row, group)) / 256 : 1;
  return std::ldexp(factor * kCoarse[pick(3, 4, row, group)], -bits);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

Weights::Weights(Device& device, WeightFormat format, Grain grain, int rows, int inputs)
    : device_(device),
      grain_(grain),
      shape_{.dtype = device.target().dtype, .outputs = rows, .inputs = inputs, .format = format},
      stored_(row_bytes() * rows) {
  const BlockFormat blocks =
      shape_.is_quantized() ? blocks_of(format) : kInt8Blocks;  // Dense rows hold such values too.
  const int bits = blocks.bits;
  const int group = blocks.group;
  const auto weight = [&](int row, int column) {
    return column < inputs ? code_at(bits, row, column) * scale_at(bits, grain, row, column / group) : 0;
  };
  values_ = format == WeightFormat::Dense && grain == Grain::Fine
                ? random_values(shape_.dtype, 5, rows, inputs)
                : Values(rows, round_up(inputs, kBlockInputs), weight);
  for (int row = 0; row < rows; ++row) {
    std::byte* to = stored_.data() + row_bytes() * row;
    if (format == WeightFormat::Dense) convert(values_[row], DType::Float32, to, shape_.dtype, inputs);
    for (int first = 0; format != WeightFormat::Dense && first < inputs; first += kBlockInputs) {
      const float scales[] = {scale_at(bits, grain, row, first / group), scale_at(bits, grain, row, first / group + 1)};
      encode_block(values_[row] + first, scales, format, to);
      to += blocks.bytes();
    }
  }
}

Matrix Weights::pack(int outputs, FunctionRef<int(int)> source) const {
  Matrix matrix = shape_;
  matrix.outputs = outputs;
  matrix.data = device_.allocate(row_bytes() * outputs);
  device_.backend().pack(
      [&](int first, StoredRows out) {
        for (int row = 0; row < out.count; ++row) std::copy_n(stored(source(first + row)), row_bytes(), out.at(row, 0));
      },
      matrix);
  return matrix;
}

Matrix Weights::pack(int outputs) const {
  return pack(outputs, [&](int row) { return row % values_.rows; });
}

Bounded Weights::dot(const float* x, int row, std::span<const Leaf> leaves) const {
  double value = 0;
  double size = 0;
  double weight_size = 0;
  int terms = 0;
  for (const Leaf& leaf : leaves) {
    for (const Range& run : leaf.runs) {
      for (int k = run.begin; k < run.end; ++k) {
        const double weight = x[k] != 0 ? values_[row][k] : 0;
        value += x[k] * weight;
        size += std::abs(x[k] * weight);
        weight_size += std::abs(weight);
        terms += x[k] != 0 ? 1 : 0;
      }
    }
  }
  const Target& target = device_.target();
  double error = 0;
  if (grain_ == Grain::Fine) {
    // An addition a term. Hopper's three TF32 products for one of float32 miss less than 2^-19 of it.
    error += (terms * kUlp + 0x1p-19) * size;
    // Quantised weights may be expanded to the model's type.
    if (shape_.is_quantized()) error += unit_roundoff(target.dtype) * size;
    // AMX splits float16 operands, and leaves out the product of the low parts, which are below 2^-7 and 2^-8.
    if (target.kernels == "amx" && target.dtype == DType::Float16) error += 0x1p-15 * size;
  }
  if (shape_.is_quantized() && !target.on_gpu) {
    // The CPU rounds inputs, which are within 1, to steps of 1 / 32767, and for float32 rounds the rest again. Each of
    // those planes adds once for every group of 32 and every edge of a leaf, and its scales cost a few roundings.
    error += (target.dtype == DType::Float32 ? 0x1p-30 : 0.5 / 32767) * weight_size;
    error += (ceil_div(shape_.inputs, 16) + 4 * kLeaves) * kUlp * size;
  }
  return {value, error};
}

Bounded activate(Activation activation, Bounded x) {
  // No smooth activation is steeper than 1.13. Each is x times a function up to 1, which kernels get to 4 ulp of 1.
  const auto weighed = [&](double weight) { return Bounded{x.value * weight, 1.13 * x.error + 4 * kUlp * x.size()}; };
  const Bounded positive{std::max(x.value, 0.0), x.error};
  switch (activation) {
    case Activation::None:
      break;
    case Activation::Relu:
      return positive;
    case Activation::ReluSquared:
      return positive * positive;
    case Activation::Gelu:
      return weighed(std::erfc(-x.value / std::numbers::sqrt2) / 2);
    case Activation::GeluTanh:
      return weighed((1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x.value + 0.044715 * std::pow(x.value, 3)))) /
                     2);
    case Activation::QuickGelu:
      return weighed(sigmoid(1.702 * x.value));
    case Activation::Silu:
      return weighed(sigmoid(x.value));
  }
  return x;
}

Product::Product(Device& device, WeightFormat format, Grain grain, int inputs, const LayerOptions& options)
    : device_(device),
      weights_(device, format, grain, kWeightPeriod, inputs),
      inputs_(grain == Grain::Fine
                  ? random_values(device.target().dtype, 6, kInputPeriod, inputs)
                  : Values(kInputPeriod, inputs, [](int row, int k) { return pick(17, 6, row, k) / 8.0F - 1; })),
      biases_(options.biased ? random_values(device.activations(), 7, 1, kWeightPeriod) : Values(1, kWeightPeriod)),
      layer_{.activation = options.activation, .gated = options.gated, .gate_limit = options.gate_limit} {
  const int each = options.gated ? 2 * options.outputs : options.outputs;
  const int group = device.backend().traits().gate_group;
  const auto source_of = [&](int row) {
    const int own = row % each;
    if (!options.gated) return source(own, row / each);
    const int gate = source(own / (2 * group) * group + own % group, row / each);
    return own / group % 2 == 0 ? gate : up_source(gate);
  };
  layer_.weight = weights_.pack(each * std::max(options.experts, 1), source_of);
  if (options.experts > 0) layer_.outputs_each = each;
  if (options.biased)
    layer_.bias = device.vector({1, layer_.weight.outputs, [&](int, int row) { return biases_[0][source_of(row)]; }});
}

Expected Product::sums(std::span<const Leaf> leaves) const {
  return {kInputPeriod, kWeightPeriod, [&](int row, int column) { return weights_.dot(inputs_[row], column, leaves); }};
}

Expected Product::answers(const SumOrder& order, int part) const {
  return sums(std::span(order.leaves).subspan(order.parts[part].begin, order.parts[part].size()));
}

Expected Product::answers(DType out) const {
  const Leaf all{.runs = {{0, inputs_.columns}}};
  const Expected products = sums({&all, 1});
  // Where cuBLASLt may run, a product can be stored before its bias and before its activation.
  const bool has_stages = device_.target().on_gpu && !device_.target().reproducible;
  const auto staged = [&](Bounded x) { return has_stages ? stored_as(out, x) : x; };
  return {kInputPeriod, kWeightPeriod, [&](int row, int column) {
            const auto biased = [&](int source) {
              const Bounded product = products[row][source];
              return layer_.bias != nullptr ? staged(product) + Bounded{biases_[0][source]} : product;
            };
            const double limit = layer_.gate_limit > 0 ? layer_.gate_limit : INFINITY;
            Bounded x = biased(column);
            x.value = std::min(x.value, limit);
            Bounded up = staged(biased(up_source(column)));
            if (layer_.gate_limit > 0) up = Bounded{std::clamp(up.value, -limit, limit), up.error} + Bounded{1};
            Bounded y = layer_.activation != Activation::None ? activate(layer_.activation, staged(x)) : x;
            // For 16-bit results, cuBLASLt's GELU takes the card's tanh, which is right to 2^-11.
            if (has_stages && out != DType::Float32 && layer_.activation == Activation::GeluTanh)
              y.error += 0x1p-11 * x.size();
            return stored_as(out, layer_.gated ? y * up : y);
          }};
}

SumOrder make_order(int inputs, const std::vector<int>& parts, bool parallel) {
  SumOrder order;
  for (const int size : parts) {
    order.parts[order.part_count++] = {order.leaf_count, order.leaf_count + size};
    order.leaf_count += size;
  }
  const int first_tiles = parallel ? inputs / kTile / 3 : inputs / kTile;
  const Range spans[] = {{0, first_tiles}, {first_tiles, inputs / kTile}};
  for (int run = 0; run < (parallel ? 2 : 1); ++run) {
    const auto edge = [&](int leaf) {
      const int moved = leaf == 3 && order.leaf_count > 3 ? 2 : leaf;
      return kTile * (spans[run].begin + spans[run].size() * moved / order.leaf_count);
    };
    for (int leaf = 0; leaf < order.leaf_count; ++leaf) order.leaves[leaf].runs[run] = {edge(leaf), edge(leaf + 1)};
  }
  return order;
}

}  // namespace shardwise::op_tests
