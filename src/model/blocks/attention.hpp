#pragma once

#include <memory>

#include "model/block.hpp"

namespace shardwise {

/// Attention up to its output product. A rank takes whole query heads, and the key/value heads that those read.
class AttentionHeads {
 public:
  AttentionHeads(const AttentionSpec& spec, Declarations& out);

  const Split& split() const { return split_; }
  Assembly output_matrix(const Declarations& out) const;

  /// `inner` has the split's held columns.
  void forward(const StepContext& step, Rows inner) const;

 private:
  const AttentionSpec& spec_;
  Split split_;
  Attention attention_;
  HeadRules rules_;
  Linear qkv_;
  Scratch projected_;
  Scratch angles_;
};

std::unique_ptr<Block> make_block(const AttentionSpec& spec, Declarations& out);

}  // namespace shardwise
