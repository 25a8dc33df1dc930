#pragma once

#include <optional>
#include <span>
#include <vector>

#include "model/block_stack.hpp"
#include "model/head.hpp"
#include "model/streams.hpp"
#include "model/taps.hpp"

namespace shardwise {

/// The forward pass of one rank, for every family and back end. It runs the blocks, and owns what lies between them:
/// the all-reduce, fused with the bias, the residual and the next norm. Of a pipeline it has one stage's part.
/// The spec and the shard must outlive it.
class Transformer {
 public:
  /// It keeps the hidden states that `drafter` reads.
  explicit Transformer(Declarations& out, const DraftSpec* drafter = nullptr);
  Transformer(const Transformer&) = delete;
  Transformer& operator=(const Transformer&) = delete;
  ~Transformer() = default;

  /// Runs the step's tokens through the model's blocks. Every rank must call it. A rank that is given `hidden` fills it
  /// with its stage's part of the states that the batch asks for, as HiddenLayout describes.
  void forward(StepContext step, std::span<float> hidden);

  /// Then samples for the step's outputs, as OutputHead does, if this stage has the head.
  void sample(StepContext step) const;

  /// After the step: waits for it, and fills in the last state. That is kept out of forward(), which may be captured.
  void record_last_state(StepContext step, std::span<float> hidden);

  /// What the rank passes to the next stage after a step of `rows` tokens, and where it takes what the one before
  /// passes for such a step. Empty at the ends of the pipeline.
  Rows sent(const Workspace& workspace, int rows) const;
  Rows received(const Workspace& workspace, int rows) const;

  int message_width() const { return streams_ ? spec_.streams.count * spec_.hidden : taps_.message_width(); }

  // For a drafter, in the last stage.
  Rows last_streams(const StepContext& step) const {
    return streams_->at(blocks_.size(), step.workspace, step.row_count);
  }
  const Taps& taps() const { return taps_; }
  const OutputHead* head() const { return head_ ? &*head_ : nullptr; }
  const Matrix* tokens() const;  // Null if this stage does not hold the table.

 private:
  BlockOutput receive(const StepContext& step) const;
  Rows receive_streams(const StepContext& step) const;
  void forward_streams(StepContext& step, std::span<float> hidden);
  void keep_embeddings(StepContext& step) const;

  /// The all-reduce before a block, and what reads its result. Returns false if no row needs the block.
  bool enter(size_t index, StepContext& step, Partials partials, ResidualUpdate update, std::span<float> hidden);

  bool ends_with_outputs(const StepContext& step) const;
  void keep_outputs(StepContext& step, const Norm& norm) const;
  void find_residual(StepContext& step) const;
  void record(const StepContext& step, int state, Rows from, int width, std::span<float> hidden);

  const ModelSpec& spec_;
  const Shard& shard_;
  Scratch residual_;
  Scratch normed_;
  Taps taps_;
  std::optional<Streams> streams_;
  std::optional<Scratch> embedded_;     // If blocks read the embeddings.
  std::optional<Embedding> embedding_;  // Then, and in the first stage.
  Scratch received_;  // In later stages: the rows that the rank owns, from its namesake in the stage before.
  std::optional<Norm> embedding_norm_;
  BlockStack blocks_;
  std::optional<OutputHead> head_;   // In the last stage.
  std::optional<Scratch> selected_;  // The outputs' residual, if the last block may leave the other rows out.
  std::vector<std::byte> downloaded_;
};

}  // namespace shardwise
