#pragma once

#include <optional>
#include <vector>

#include "model/drafters/drafter.hpp"

namespace shardwise {

/// What all kinds of draft heads have: a token table, the product `fc`, some layers and an output head.
class DraftHeads : public Drafter {
 protected:
  DraftHeads(const DraftSpec& spec, const Declarations& model, const Transformer& transformer);

  // In this order.
  void declare_tokens(Declarations& out, Declarations& model);
  void declare_taps(Declarations& out);
  void declare_fc(Declarations& out, int inputs);
  void declare_layers(Declarations& out);

  /// A table with a row for each of the model's tokens.
  Table declare_table(Declarations& out, const char* module, int width,
                      WeightFormat format = WeightFormat::Dense) const;

  /// A pass with its residual.
  StepContext start_pass(const StepContext& step, const DraftPass& pass, Rows residual) const;

  /// Makes the pass's tokens the residual of `update`.
  static void embed(const StepContext& pass, const Tables& tables, ResidualUpdate update);

  /// The step's taps, normed as the spec says, as the inputs of `fc`.
  Rows join_taps(const StepContext& step) const;

  /// Starts the residual with the product, and norms that into `step.normed`.
  void apply_fc(const StepContext& step, Rows inputs, const Norm& norm) const;

  /// Runs the blocks before `end`. The first reads `input`, and the last leaves the next one's in `pass.normed`.
  void run_blocks(const StepContext& pass, Rows input, size_t end) const;

  const Transformer& model_;
  const ModelSpec& model_spec_;
  Range model_vocabulary_;  // This rank's.
  Tables tokens_;
  Scratch residual_;  // Of the passes that draft.
  Scratch followed_;  // Of the one that follows the model's rows.
  Scratch normed_;
  BlockStack blocks_;
  std::optional<OutputHead> head_;

 private:
  std::vector<Norm> tap_norms_;  // Each takes an equal share of the columns.
  Scratch joined_taps_;
  Split fc_split_;
  Linear fc_;
};

}  // namespace shardwise
