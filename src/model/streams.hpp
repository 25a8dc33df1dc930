#pragma once

#include "model/block_stack.hpp"

namespace shardwise {

/// Runs blocks on a residual of several streams. Every rank has all of their rows.
///
/// A block's output is written to the streams by the mixer of the next, into the other of two buffers. So a StreamWrite
/// is always pending.
class Streams {
 public:
  explicit Streams(Declarations& out);

  /// Room that the streams may start from.
  Rows start(const Workspace& workspace, int rows) const { return workspace.rows(buffers_[1], rows); }

  /// The sum of all ranks' partials, whole and in float32.
  Rows reduce(const StepContext& step, const BlockOutput& output, ResidualUpdate update = {}) const;

  /// Readies the input of a block, or after the last one that of the head, if the stack has that. `step.streams` are
  /// then up to date. Blocks must come in order.
  void enter(const BlockStack& blocks, size_t index, StepContext& step, StreamWrite& pending) const;

  /// Then runs the block.
  void run(const BlockStack& blocks, size_t index, const StepContext& step, StreamWrite& pending) const;

  /// Where enter() leaves them for that index.
  Rows at(size_t index, const Workspace& workspace, int rows) const {
    return workspace.rows(buffers_[index % 2], rows);
  }

 private:
  const StreamsSpec& spec_;
  Scratch buffers_[2];
  Scratch branch_;
  Scratch weights_;
};

}  // namespace shardwise
