#include "backend/adapters.hpp"

#include <algorithm>

#include "backend/backend.hpp"

namespace shardwise {

Partials AdaptedProduct::shrink(Rows in, const Leaf* slices, int count) const {
  Shrinking job{.tiles = tiles,
                .factors = factors,
                .in = in,
                .shrunk = {dense_rows(shrunk, DType::Float32, in.count, factors.most_chunks * kChunkRank), count}};
  std::copy_n(slices, count, job.slices);
  backend.shrink(job);
  return job.shrunk;
}

// Slices give a few rows enough work to share out. Many rows have that anyway, and each slice is read again by
// `expand`.
Partials AdaptedProduct::shrink_evenly(Rows in) const {
  constexpr int kUnit = 64;
  constexpr int kManyTiles = 48;
  const int count = reproducible || tiles.count < kManyTiles ? kLeaves : 2;
  Leaf slices[kLeaves];
  for (int slice = 0; slice < count; ++slice) {
    const Range units = even_part(ceil_div(in.width, kUnit), count, slice);
    slices[slice].runs[0] = {units.begin * kUnit, std::min(units.end * kUnit, in.width)};
  }
  return shrink(in, slices, count);
}

void AdaptedProduct::add_term(Partials parts, Rows to) const {
  backend.expand({.tiles = tiles, .factors = factors, .shrunk = parts, .sums = to, .out = to});
}

void AdaptedProduct::linear(Rows in, const Linear& layer, Rows out) const {
  Expansion job{.tiles = tiles,
                .factors = factors,
                .shrunk = shrink_evenly(in),
                .sums = out,
                .out = out,
                .activation = layer.activation,
                .gated = layer.gated,
                .gate_limit = layer.gate_limit,
                .up_offset = layer.up_offset};
  // In float32, a row without an adapter gets the bits that the fused activation would give it.
  if (job.activates())
    job.sums = dense_rows(sums, reproducible ? DType::Float32 : out.dtype, in.count, layer.outputs());
  Linear base = layer;
  base.activation = Activation::None;
  base.gated = false;
  base.gate_limit = 0;
  backend.linear(in, base, job.sums);
  backend.expand(job);
}

// Like a binary counter, each leaf joins its finished siblings.
void AdaptedProduct::sum_subtree(Rows in, const Linear& layer, const SumOrder& order, Range leaves, Partials parts,
                                 Rows out) const {
  const Partials pending{dense_rows(sums, DType::Float32, out.count, out.width), kPendingSums};
  const auto level = [&](int depth) { return depth == 0 ? out : pending.part(depth - 1); };
  for (int index = 0, depth = 0; index < leaves.size(); ++index, ++depth) {
    const int leaf = leaves.begin + index;
    const SumOrder alone{.leaves = {order.leaves[leaf]}, .parts = {{0, 1}}, .leaf_count = 1, .part_count = 1};
    backend.linear_partials(in, layer, alone, {level(depth)});
    add_term({parts.part(leaf)}, level(depth));
    for (int bit = 1; (index & bit) != 0; bit *= 2, --depth) backend.add(level(depth), level(depth - 1));
  }
}

void AdaptedProduct::linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) const {
  if (!reproducible) {
    const Partials parts = shrink_evenly(in);
    backend.linear_partials(in, layer, order, out);
    return add_term(parts, out.first);
  }
  const Partials parts = shrink(in, order.leaves, order.leaf_count);
  for (int part = 0; part < order.part_count; ++part)
    sum_subtree(in, layer, order, order.parts[part], parts, out.part(part));
}

}  // namespace shardwise
