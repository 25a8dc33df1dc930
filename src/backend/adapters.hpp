#pragma once

// LoRA adapters as a term of a linear layer: out = activation(in x weight^T + bias + scale * (in x A^T) x B^T), where
// each row has the factors of its own adapter, or none. See "Adapters" in docs/architecture.md.

#include "backend/ops.hpp"

namespace shardwise {

class Backend;

inline constexpr int kChunkRank = kTile;  // A module's rank is cut into chunks of this many, padded with zeros.
inline constexpr int kMaxSegments = 8;

/// Every adapter's factors for one matrix.
///
/// A fused matrix has a segment of result columns for each of its modules, which reads only that module's chunks.
/// Modules that share a tile of columns share a segment. A gated matrix has two, the gate's and the up values', which
/// both span the result.
struct AdapterFactors {
  /// What an adapter has for a segment.
  struct Place {
    Range chunks;       // Counted from the adapter's first.
    int first_row = 0;  // Of `b`, which has the segment's rows once for each chunk.
  };
  static constexpr int kPlaceWords = 3;  // Its first chunk of `a`, its end, and first_row / kTile.

  Matrix a;                       // [chunks * kChunkRank, inputs], adapter by adapter and segment by segment.
  Matrix b;                       // [rows, kChunkRank]
  const float* places = nullptr;  // [adapters, segments, kPlaceWords]
  const float* scales = nullptr;  // By chunk of `a`.
  Range segments[kMaxSegments];
  int segment_count = 0;
  int most_chunks = 0;  // Of one adapter.

  /// An adapter's chunks of `a`.
  SHARDWISE_SHARED Range chunks_of(int adapter) const {
    if (adapter == kNoAdapter) return {};
    return {word(adapter, 0, 0), word(adapter, segment_count - 1, 1)};
  }

  SHARDWISE_SHARED Place place_of(int adapter, int segment) const {
    if (adapter == kNoAdapter) return {};
    const int first = word(adapter, 0, 0);
    return {{word(adapter, segment, 0) - first, word(adapter, segment, 1) - first}, kTile * word(adapter, segment, 2)};
  }

 private:
  SHARDWISE_SHARED int word(int adapter, int segment, int index) const {
    return static_cast<int>(places[(adapter * segment_count + segment) * kPlaceWords + index]);
  }
};

/// shrunk.part(i)[row] = scale * (in[row] x A^T) over the inputs of slices[i], for the chunks of the row's adapter.
struct Shrinking {
  AdapterTiles tiles;
  AdapterFactors factors;
  Rows in;
  Leaf slices[kLeaves];
  Partials shrunk;  // Of most_chunks * kChunkRank columns.
};

/// out[row] = activation(sums[row] + (the sum of the row's parts of `shrunk`) x B^T), as in Linear. It may overwrite
/// `shrunk` and `sums`.
struct Expansion {
  AdapterTiles tiles;
  AdapterFactors factors;
  Partials shrunk;
  Rows sums;  // In float32 or the activations' type. Without an activation or a gate they are `out`.
  Rows out;
  Activation activation = Activation::None;
  bool gated = false;
  float gate_limit = 0;
  float up_offset = 1;

  SHARDWISE_SHARED bool activates() const { return gated || activation != Activation::None; }
};

/// Backend::linear and Backend::linear_partials with the adapters' term. The base product runs on its usual kernels.
struct AdaptedProduct {
  static constexpr int kPendingSums = 3;  // Subtrees of kLeaves leaves that wait beside the result.

  Backend& backend;
  AdapterTiles tiles;
  const AdapterFactors& factors;
  bool reproducible = false;
  std::byte* shrunk = nullptr;  // Room for shrunk_floats() for each row.
  std::byte* sums = nullptr;    // Room for a float32 row of an activated layer's outputs, or kPendingSums of partials.

  static int shrunk_floats(const AdapterFactors& factors) { return kLeaves * factors.most_chunks * kChunkRank; }

  void linear(Rows in, const Linear& layer, Rows out) const;
  void linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) const;

 private:
  Partials shrink(Rows in, const Leaf* slices, int count) const;
  Partials shrink_evenly(Rows in) const;
  void add_term(Partials parts, Rows to) const;
  void sum_subtree(Rows in, const Linear& layer, const SumOrder& order, Range leaves, Partials parts, Rows out) const;
};

}  // namespace shardwise
