#pragma once

// Products that join several modules' weights, as far as their formats allow.

#include <deque>

#include "model/block.hpp"

namespace shardwise {

/// Modules with the same inputs, one below the other. Neighbours of one format share a matrix.
class Projection {
 public:
  /// Modules come in the order of their rows. One whose format is not that of the last starts on a multiple of kTile.
  void add(std::string module, Selection rows, MatrixFormat format, bool has_bias);

  /// `outputs` includes the padding.
  void declare(Declarations& out, int outputs, int inputs);

  /// Writes the columns of `out` from `first`, a multiple of kTile, up to `outputs`. Only a drafter, which has no
  /// adapters, skips any.
  void forward(const StepContext& step, Rows in, Rows out, int first = 0) const;

 private:
  struct Part {
    int first = 0;
    Assembly weight;
    Assembly biased;  // The pieces that have a bias.
    Linear layer;
    AdapterTerm adapters;
  };

  std::deque<Part> parts_;
};

/// The sum of two modules' output products, whose inputs lie side by side. They are one product if they have one format
/// without group scales. Otherwise the first takes an all-reduce of its own.
class JointOutput {
 public:
  /// It must not move.
  void declare(Declarations& out, const Split& first, const Assembly& first_matrix, const Split& second,
               const Assembly& second_matrix);

  /// May overwrite `step.normed`.
  BlockOutput forward(const StepContext& step, Rows inner) const;

 private:
  Linear first_;
  SumOrder first_order_;
  AdapterTerm first_adapters_;
  std::optional<Linear> second_;
  SumOrder second_order_;
  AdapterTerm second_adapters_;
  float branch_scale_ = 1;
};

}  // namespace shardwise
