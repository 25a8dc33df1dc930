#pragma once

#include <cstddef>
#include <vector>

#include "backend/sum_order.hpp"
#include "core/rows.hpp"

namespace shardwise {

inline constexpr int kMaxGatheredWords = 256;  // For each output and rank. See Collective::gather.

/// The most that a step asks of the collectives.
struct CollectiveSize {
  int rows = 0;        // Tokens.
  int hidden = 0;      // Padded.
  int terms = 1;       // See ResidualUpdate.
  int outputs = 0;     // For Collective::gather and the broadcast of their slots.
  int whole_rows = 0;  // For Collective::gather_logits.
};

/// The rows of a step whose residual a rank holds, whichever algorithm has run.
SHARDWISE_SHARED Range owned_rows(int rows, int ranks, int rank) { return even_part(rows, ranks, rank); }

inline Rows owned_rows(Rows rows, int ranks, int rank) {
  const Range owned = owned_rows(rows.count, ranks, rank);
  return rows.rows(owned.begin, owned.size());
}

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
