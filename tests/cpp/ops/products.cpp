#include "products.hpp"

#include <algorithm>
#include <numbers>

namespace shardwise::op_tests {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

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

Product::Product(Device& device, PartFormat format, Grain grain, int inputs, const LayerOptions& options)
    : device_(device),
      weights_(device, format, grain, kWeightPeriod, inputs),
      inputs_(
          (grain == Grain::Fine ? fine_inputs : coarse_inputs)(device.target(), format.codes, 6, kInputPeriod, inputs)),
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
