#pragma once

#include <memory>

#include "model/blocks/indexer.hpp"

namespace shardwise {

/// Attention up to its output product. A rank takes whole query heads, and the key/value heads that those read.
class AttentionHeads {
 public:
  AttentionHeads(const AttentionSpec& spec, Declarations& out);

  const Split& split() const { return split_; }
  Assembly output_matrix(const Declarations& out) const;

  /// `out` has the split's own columns.
  void forward(const StepContext& step, Rows out) const;
  void append(const StepContext& step) const;

  /// See Block.
  bool starts_with_linear() const { return !indexer_; }

 private:
  void declare_rules(Declarations& out);
  void declare_projection(Declarations& out);
  void adjust(const StepContext& step, HeadRules rules, Rows qkv) const;
  Attention rotating(const StepContext& step) const;
  int gate_width() const { return spec_.gated ? split_.width : 0; }

  const AttentionSpec& spec_;
  Split split_;
  Attention attention_;
  HeadRules rules_;
  Projection qkv_;
  Scratch projected_;   // The gates, if there are any, and then the queries, keys and values.
  Scratch squares_[2];  // Of norms that span heads: as the all-reduce adds them, and as it gives them.
  Scratch angles_;
  std::optional<Indexer> indexer_;
};

std::unique_ptr<Block> make_block(const AttentionSpec& spec, Declarations& out);

}  // namespace shardwise
