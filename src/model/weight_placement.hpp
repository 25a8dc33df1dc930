#pragma once

// Which of a rank's weights stay on a GPU that cannot hold them all.

#include <vector>

#include "model/declarations.hpp"

namespace shardwise {

/// Moves weights to the host until the others take at most `device_bytes`, or only those that must stay are left. What
/// is read least for its size goes first.
void place_weights(Requirements& needed, size_t device_bytes);

/// Where the weights of one role lie, and how many of those bytes a lone row's step reads.
struct PlacedWeights {
  WeightRole role = WeightRole::Resident;
  size_t on_device = 0;
  size_t on_host = 0;
  double read_on_device = 0;
  double read_on_host = 0;
};

/// For each role that has weights, in their order.
std::vector<PlacedWeights> summarize_placement(const Requirements& needed);

}  // namespace shardwise
