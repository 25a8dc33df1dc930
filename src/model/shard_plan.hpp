#pragma once

#include <cstdint>
#include <vector>

#include "backend/collective_plan.hpp"
#include "model/assembly.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// How to cut when the rank count does not divide kLeaves. When it does, both give the same plan.
enum class Cuts : uint8_t {
  Even,      // As evenly as whole heads and column groups allow.
  OnLeaves,  // On the leaves of one rank's plan, so that sums keep their bits.
};

/// A rank's part of a block's inner axis, which gives the inputs of the block's output product.
struct Split {
  Range own;      // Heads or columns, counted in the whole model.
  int width = 0;  // Of their activations, padding included.

  /// The rank holds the output matrix's inputs for its own activations, widened to whole blocks if it is quantised.
  /// The activations for the others are zeros.
  int held = 0;
  int lead = 0;  // Held inputs before its own.
  Inputs inputs;
  SumOrder order;
  MatrixFormat format;  // Of the output matrix.

  /// The rank's part of the output matrix.
  Assembly output_matrix(const std::string& module, int outputs) const;

  /// For a product whose inputs are this split's and then another's. Each leaf runs through both.
  SumOrder order_with(const Split& next) const;
};

/// One rank's share. Ranges index the whole model.
struct Shard {
  int rank = 0;   // Within its pipeline stage.
  int ranks = 1;  // Of each stage.
  int stage = 0;
  int stages = 1;
  Range leaves;
  int leaf_total = kLeaves;
  int most_ranks = 1;  // That the model can have.

  Range vocabulary;
  Range positions;  // Rows of the learned position table.
  Range token_types;

  /// Its rank in the whole model.
  int number() const { return stage * ranks + rank; }
  bool is_first_stage() const { return stage == 0; }
  bool is_last_stage() const { return stage == stages - 1; }
  Range layers(const ModelSpec& spec) const;

  /// Takes its rows of a model's tables.
  void take_tables(const ModelSpec& spec);

  /// `format` is that of the output matrix. Heads move in groups of `unit`.
  Split split_heads(int heads, int head_dim, MatrixFormat format, int unit = 1) const;
  Split split_columns(int columns, MatrixFormat format) const;
};

/// Gives leaves of the order of additions, and rows of the tables, to ranks. Blocks cut their axes by those leaves.
/// Every pipeline stage is cut alike.
class ShardPlan {
 public:
  /// Each stage has `ranks`.
  ShardPlan(const ModelSpec& spec, int ranks, Cuts cuts = Cuts::Even, int stages = 1);

  /// Every rank needs a head in each attention block.
  static int most_ranks(const ModelSpec& spec);

  /// These count the ranks of all stages.
  int ranks() const { return static_cast<int>(shards_.size()); }
  const Shard& shard(int number) const { return shards_[number]; }

  int stages() const { return shards_.front().stages; }
  int stage_ranks() const { return shards_.front().ranks; }

  /// Those of one stage.
  const CollectivePlan& collectives() const { return collectives_; }

 private:
  void repeat_for_stages();

  std::vector<Shard> shards_;
  CollectivePlan collectives_;
};

}  // namespace shardwise
