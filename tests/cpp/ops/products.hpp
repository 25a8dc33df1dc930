#pragma once

// Linear layers, and the reference for their results.

#include <span>
#include <vector>

#include "weights.hpp"

namespace shardwise::op_tests {

Bounded activate(Activation activation, Bounded x);

struct LayerOptions {
  int outputs = 0;  // Columns of the result.
  bool biased = false;
  Activation activation = Activation::None;
  bool gated = false;
  float gate_limit = 0;
  int experts = 0;
};

/// A linear layer and its inputs. The rows of both repeat, so that a small table of answers checks every result of a
/// large product. The periods are primes, which no tile's size divides.
class Product {
 public:
  static constexpr int kInputPeriod = 29;
  static constexpr int kWeightPeriod = 37;

  Product(Device& device, PartFormat format, Grain grain, int inputs, const LayerOptions& options);

  const Linear& layer() const { return layer_; }
  Values inputs(int rows) const { return repeated(inputs_, rows); }

  /// Results over all inputs, or those of a part of an order, to be looked up with answer().
  Expected answers(DType out) const;
  Expected answers(const SumOrder& order, int part) const;

  static Bounded answer(const Expected& answers, int row, int column, int expert = 0) {
    return answers[row % kInputPeriod][source(column, expert)];
  }

 private:
  static int source(int column, int expert) { return (column + 5 * expert) % kWeightPeriod; }
  static int up_source(int gate_source) { return (gate_source + 11) % kWeightPeriod; }
  Expected sums(std::span<const Leaf> leaves) const;

  Device& device_;
  Weights weights_;
  Values inputs_;
  Values biases_;  // By the distinct rows.
  Linear layer_;
};

/// Cuts `inputs` into ragged leaves, and those into subtrees of the sizes in `parts`. Leaf 2 is empty. With `parallel`
/// a leaf has two runs.
SumOrder make_order(int inputs, const std::vector<int>& parts, bool parallel);

/// Without `reproducible`, a GPU takes only orders of one part.
inline bool takes_parts(const Target& target) { return !target.on_gpu || target.reproducible; }

inline bool takes_slabs(const Target& target) {
  return target.kernels == "amx" && target.dtype != DType::Float32 && !target.reproducible;
}

}  // namespace shardwise::op_tests
