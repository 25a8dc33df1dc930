#pragma once

#include <vector>

#include "quant/format.hpp"

namespace shardwise {

/// How a matrix is cut into blocks. Each head is first padded as the engine stores it, and blocks count from the whole
/// matrix's first input, so they do not depend on the ranks.
struct Quantizer {
  WeightFormat format = WeightFormat::Int8;
  int inputs = 0;
  int head_size = 0;              // All of the inputs, unless they are attention's output.
  std::vector<float> importance;  // Of each input's squared error, in whole blocks. Empty if all count alike.

  int blocks() const;

  /// The inputs that some blocks hold.
  Range inputs_of(Range some) const;

  /// `values` are the inputs of the blocks from `first` on. The result is the same on every machine.
  void quantize(Rows values, int first, StoredRows blocks) const;
  void dequantize(StoredRows blocks, int first, Rows values) const;

  /// Sets `importance` from the weights of the norm that makes the inputs.
  void weigh_by_norm(std::vector<float> weights);
};

}  // namespace shardwise
