#pragma once

// Matrices of each format, and the reference for their products.

#include <cstdint>
#include <span>
#include <vector>

#include "harness.hpp"

namespace shardwise::op_tests {

inline constexpr WeightFormat kFormats[] = {WeightFormat::Dense, WeightFormat::Int8, WeightFormat::Int4};

enum class Grain : uint8_t {
  Coarse,  // Small multiples of a power of two. Every type holds them, and float32 holds every sum of their products.
  Fine,    // Values that use every bit of their type.
};

/// The distinct rows of a matrix. Of any 256 rows, each column has every code.
class Weights {
 public:
  Weights(Device& device, WeightFormat format, Grain grain, int rows, int inputs);

  const Values& values() const { return values_; }
  size_t row_bytes() const { return shape_.row_bytes(); }
  const std::byte* stored(int row) const { return stored_.data() + row_bytes() * row; }

  /// A matrix on the device whose row r is row `source(r)` of these.
  Matrix pack(int outputs, FunctionRef<int(int)> source) const;
  Matrix pack(int outputs) const;

  /// The product of `x` and a row, over the inputs of some leaves.
  Bounded dot(const float* x, int row, std::span<const Leaf> leaves) const;

 private:
  Device& device_;
  Grain grain_;
  Matrix shape_;
  Values values_;
  std::vector<std::byte> stored_;
};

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

  Product(Device& device, WeightFormat format, Grain grain, int inputs, const LayerOptions& options);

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

}  // namespace shardwise::op_tests
