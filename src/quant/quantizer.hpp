#pragma once

#include <vector>

#include "core/function_ref.hpp"
#include "quant/format.hpp"

namespace shardwise {

/// Whether the engine can round weights to it. The others come only from checkpoints.
constexpr bool can_quantize_to(WeightFormat format) {
  return format == WeightFormat::Int8 || format == WeightFormat::Int4 || format == WeightFormat::Fp8;
}

/// How a matrix is cut into blocks. Each head is first padded as the engine stores it, and blocks and groups count from
/// the whole matrix's first input, so they do not depend on the ranks.
struct Quantizer {
  MatrixFormat format = WeightFormat::Int8;
  int inputs = 0;
  int head_size = 0;              // All of the inputs, unless they are attention's output.
  std::vector<float> importance;  // Of each input's squared error, in whole blocks. Empty if all count alike.

  int blocks() const;
  int groups() const { return has_group_scales(format.codes) ? format.groups_of({0, blocks()}).end : 0; }
  bool pads_heads() const { return head_size < inputs && head_size != padded(head_size); }

  /// The inputs that some blocks hold.
  Range inputs_of(Range some) const;

  /// Calls `visit(inputs, place)` for each run of a block's inputs. Both count from those of block `first`.
  void for_each_run(int first, int block, FunctionRef<void(Range, int)> visit) const;

  /// The blocks of some whole groups.
  Range blocks_in(Range groups) const;

  /// The blocks whose values decide these: all of their groups.
  Range deciding(Range some) const;

  /// Gives the blocks from `first` on. `values` are the inputs of those that decide them. The result is the same on
  /// every machine.
  void quantize(Rows values, int first, StoredRows blocks) const;

  /// Gives the group scales from `first` on. `values` are the inputs of those groups.
  void measure(Rows values, int first, Rows scales) const;

  /// Whole rows. `scales` are read only if the format has group scales.
  void dequantize(StoredRows blocks, Rows scales, Rows values) const;

  /// Sets `importance` from the weights of the norm that makes the inputs.
  void weigh_by_norm(std::vector<float> weights);
};

}  // namespace shardwise
