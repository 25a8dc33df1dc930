#pragma once

// Which slices of which checkpoint tensors make up a stored matrix.

#include <string>
#include <vector>

#include "backend/ops.hpp"
#include "backend/strided_copy.hpp"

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
  int whole = 0;  // The source axis's length.

  /// They follow each other in the source with no gap, and are stored in that order or its reverse.
  std::vector<Run> runs;

  Range span() const { return runs.empty() ? Range{} : Range{runs.front().from.begin, runs.back().from.end}; }

  /// The same indices and places. Runs that lie evenly apart become one entry.
  std::vector<Stripes> stripes() const;
};

/// Indices `range` in one piece.
inline Selection select_range(int whole, Range range, int to = 0) { return {whole, {{range, to}}}; }
inline Selection select_all(int whole, int to = 0) { return select_range(whole, {0, whole}, to); }

/// Indices `range` in groups of `group`, stored `stride` apart. Pads heads, and interleaves gate with up.
Selection select_groups(int whole, Range range, int group, int stride, int to = 0);

/// The inputs that a rank takes of a tensor.
struct Inputs {
  int whole = 0;
  int head_size = 0;  // All of the inputs, unless they are attention's output.
  Selection stored;   // Counts blocks if the matrix is quantised.
};

inline Inputs all_inputs(int count, MatrixFormat format = {}) {
  return {count, count, select_all(stored_width(count, format.codes))};
}

/// A rectangle selected from one source tensor.
struct Piece {
  std::string module;  // A canonical name, without its last part, such as ".weight".
  Selection outputs;
  Inputs inputs;
};

/// A stored matrix, put together from pieces. What no piece covers is zero.
struct Assembly {
  int outputs = 0;
  int inputs = 0;
  MatrixFormat format;
  std::vector<Piece> pieces;
  const char* suffix = ".weight";  // Of its tensors' names.
  bool is_vocabulary = false;      // Its outputs are tokens, and its inputs may come from the final norm.

  std::string tensor(const Piece& piece) const { return piece.module + suffix; }

  /// The biases of the same outputs, as a matrix with one input.
  Assembly bias() const;

  /// The group scales of the same weights, as a matrix whose inputs are groups. All pieces must take the same inputs.
  Assembly group_scales() const;

  /// Where those groups lie, with no data.
  GroupScales groups() const;
};

/// Whole heads of `size` rows each, of `total`, stored with their padding from row `to` on.
Selection select_heads(int total, Range heads, int size, int to = 0);

/// A matrix with the inputs of `left` and then those of `right`, which have the same outputs and one format
/// without group scales.
Assembly side_by_side(Assembly left, Assembly right);

/// A matrix that every rank holds whole.
Assembly whole_matrix(const std::string& module, int outputs, int inputs, MatrixFormat format = {});

}  // namespace shardwise
