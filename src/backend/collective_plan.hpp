#pragma once

#include <cstddef>
#include <vector>

#include "backend/sum_order.hpp"

namespace shardwise {

/// What each rank brings to the collectives. It is all that they know of a model.
struct CollectivePlan {
  struct Share {
    int parts = 0;  // Partial sums of each row.
    Range vocabulary;

    size_t partials_bytes(int rows, int hidden) const { return sizeof(float) * parts * rows * hidden; }
  };

  std::vector<Share> shares;  // By rank.

  /// The terms of an all-reduce, in groups of kLeaves. Each group is a tree; groups are added in turn.
  std::vector<SumSlot> slots;

  int ranks() const { return static_cast<int>(shares.size()); }
};

}  // namespace shardwise
