#pragma once

#include <string>
#include <vector>

#include "core/arithmetic.hpp"
#include "load/source.hpp"

namespace shardwise {

/// Indices `from` of a source axis, stored from index `to` on.
struct Run {
  Range from;
  int to = 0;

  /// The part that comes from these indices of the source.
  Run taking(Range indices) const {
    const Range part = overlap(from, indices);
    return {part, to + part.begin - from.begin};
  }
};

/// The part of a source axis that a rank takes, and where it puts it.
struct Selection {
  int whole = 0;          // The source axis's length.
  std::vector<Run> runs;  // They follow each other in the source with no gap.

  Range span() const { return runs.empty() ? Range{} : Range{runs.front().from.begin, runs.back().from.end}; }
};

/// Indices `range` in one piece.
Selection select_range(int whole, Range range, int to = 0);

/// Indices `range` in groups of `group`, stored `stride` apart. Pads heads, and interleaves gate with up.
Selection select_groups(int whole, Range range, int group, int stride, int to = 0);

/// A rectangle selected from one source tensor.
struct Piece {
  std::string tensor;  // Canonical name, without ".weight" or ".bias".
  Selection outputs;
  Selection inputs;
};

/// A stored matrix, put together from slices of source tensors. What no piece covers is zero.
/// This is the one statement of how a weight is split: loading, shape checks and sizes all read it.
struct Assembly {
  int outputs = 0;
  int inputs = 0;
  std::vector<Piece> pieces;
  std::string suffix = ".weight";
  WeightFormat format = WeightFormat::Dense;  // If it has blocks, the pieces count their inputs in blocks.

  /// The biases of the same outputs, as a matrix with one input.
  Assembly bias() const;

  /// Fills `out` with the stored rows from `first` on.
  void read(const SourceTensors& sources, int first, StoredRows out) const;
};

}  // namespace shardwise
