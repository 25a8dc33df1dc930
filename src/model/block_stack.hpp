#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "model/stream_mixer.hpp"

namespace shardwise {

/// The blocks of some layers, and what the all-reduces between them apply.
class BlockStack {
 public:
  /// Adds the layer's blocks.
  void declare_layer(Declarations& out, int layer);

  /// Follows the last layer. If it `feeds_head`, it declares the model's final norm and mixer.
  void declare_end(Declarations& out, bool feeds_head);

  size_t size() const { return blocks_.size(); }
  const Block& block(size_t index) const { return *blocks_[index].block; }

  /// The layer that a block begins, if any.
  std::optional<int> layer(size_t index) const { return blocks_[index].layer; }

  /// The layer that a block ends, if any.
  std::optional<int> ended_layer(size_t index) const { return blocks_[index].ended_layer; }

  /// Whether a block keeps no state, and needs of each row only its residual.
  bool is_row_wise(size_t index) const { return blocks_[index].is_row_wise; }

  /// The norm of a block's input. After the last block, it is the final norm.
  Norm& input_norm(size_t index) { return input_norms_[index]; }
  const Norm& input_norm(size_t index) const { return input_norms_[index]; }

  /// Likewise, what reads the streams for it. Null for a block that works on them itself.
  const StreamMixer* mixer(size_t index) const { return mixers_[index].get(); }

  /// Fills the tables of angles, before any block runs.
  void prepare(const StepContext& step) const;

  /// What adds a block's output to the residual, and norms that for the next.
  ResidualUpdate update_after(size_t index, const StepContext& step, const BlockOutput& output) const;

  /// See StepContext.
  std::optional<Vector> plain_bias(size_t index) const;

 private:
  struct PlacedBlock {
    std::unique_ptr<Block> block;
    std::optional<int> layer;
    std::optional<int> ended_layer;
    const float* residual_scale = nullptr;
    bool is_row_wise = false;
  };

  std::vector<PlacedBlock> blocks_;
  std::vector<Norm> input_norms_;
  std::vector<std::unique_ptr<StreamMixer>> mixers_;
  float branch_scale_ = 1;
  std::vector<RotaryTable> rotary_tables_;
};

}  // namespace shardwise
