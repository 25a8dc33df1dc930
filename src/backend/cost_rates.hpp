#pragma once

namespace shardwise {

/// What a step's work costs on a device, as the bytes of weights that it could read in that time. They decide how much
/// is drafted. benchmarks/round_cost.py shows the times that they were fitted to.
struct CostRates {
  static constexpr float kHostSlowness = 25;  // What a GPU reads of its own memory, for each byte of offloaded weights.

  float weight_row = 0;     // One row's product with one weight.
  float quantized_row = 0;  // The same if the weight is quantised.
  float overlap = 1;        // Reading and arithmetic together cost their p-norm for this p: with 1, their sum.
  float second_row = 0;     // For each byte of quantised weights, once there is more than one row.
  float cache_row = 0;      // For each byte of a sequence's cache, and each of its drafts.
  float block = 0;          // The launches of a block, and the waits between them.
  float checking = 0;       // For each block, once a step has drafts.
  float host_wait = 0;      // Leaving the device idle until the host has seen a step's result.
};

}  // namespace shardwise
