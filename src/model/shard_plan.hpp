#pragma once

#include <cstdint>
#include <vector>

#include "backend/collective_plan.hpp"
#include "backend/sum_order.hpp"
#include "core/rows.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// How to cut when the rank count does not divide kLeaves. When it does, both give the same plan.
enum class Cuts : uint8_t {
  Even,      // As evenly as whole heads and column groups allow.
  OnLeaves,  // On the leaves of one rank's plan, so that sums keep their bits.
};

/// A rank's columns of an MLP.
struct MlpShare {
  Range columns;
  Range inputs;  // As Shard::attention_inputs, for the down projection.
  SumOrder order;

  int width() const { return padded(columns.size()); }
  int lead() const { return columns.begin - inputs.begin; }
};

/// One rank's share. Ranges index the whole model.
struct Shard {
  Range heads;
  Range kv_heads;  // Overlaps a neighbour's where a group of query heads is cut.
  MlpShare mlp;
  MlpShare expert;  // Of every expert.
  Range vocabulary;
  Range positions;  // Rows of the learned position table.
  Range token_types;

  int head_stride = 0;  // Stored size of a head.

  /// The inputs that the rank holds of the attention output, counted with padded heads. They are its own, widened to
  /// whole blocks if the matrix is quantised. The activations for the others are zeros.
  Range attention_inputs;
  SumOrder attention_order;
  SumOrder parallel_order;  // Attention and MLP columns side by side.

  int qkv_width() const { return (heads.size() + 2 * kv_heads.size()) * head_stride; }
  int attention_width() const { return heads.size() * head_stride; }
  int attention_lead() const { return heads.begin * head_stride - attention_inputs.begin; }
  int inner_width() const { return attention_inputs.size() + mlp.inputs.size(); }
};

/// Gives whole heads, MLP columns and table rows to ranks, and fixes the order of their additions.
class ShardPlan {
 public:
  ShardPlan(const ModelSpec& spec, int ranks, Cuts cuts = Cuts::Even);

  int ranks() const { return static_cast<int>(shards_.size()); }
  const Shard& shard(int rank) const { return shards_[rank]; }
  const CollectivePlan& collectives() const { return collectives_; }

 private:
  std::vector<Shard> shards_;
  CollectivePlan collectives_;
};

}  // namespace shardwise
