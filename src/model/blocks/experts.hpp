#pragma once

// The parts of a block of experts.

#include "model/blocks/mlp.hpp"

namespace shardwise {

/// Every rank holds the whole router, and routes for itself.
class RouterLogits {
 public:
  RouterLogits(const MoeSpec& spec, Declarations& out);

  /// Gives the Routing but for its choices and tiles.
  Routing forward(const StepContext& step, Rows in) const;

 private:
  const MoeSpec& spec_;
  Linear layer_;
  Router router_;
  Scratch logits_;
};

/// A rank holds its columns of every expert. A slot is one choice of one token.
class RoutedExperts {
 public:
  /// With `joins_shared`, combine() takes a shared expert's results too.
  RoutedExperts(const MoeSpec& spec, Declarations& out, bool joins_shared);

  /// Runs the experts that the tokens choose, and `beside`: before them, or while the CPU is at work on them.
  void forward(const StepContext& step, Routing routing, Rows in, FunctionRef<void()> beside = [] {}) const;

  /// Then gives the rank's partial sums, in the experts' outer width.
  BlockOutput combine(const StepContext& step, Partials shared = {.count = 0}) const;

  /// The same as the last thing that a block does. See StepContext::conclude.
  BlockOutput conclude(const StepContext& step, Partials shared) const;

 private:
  ExpertResults results(const StepContext& step, Partials shared) const;
  Choices choices(const StepContext& step) const;
  Partials outputs(const StepContext& step) const;

  Choices choices_;
  MlpColumns columns_;
  Linear down_;
  ExpertResults biases_;
  Scratch experts_;
  Scratch slots_;
  Scratch weights_;
  Scratch tiles_;
  Scratch sorted_;
  Scratch inner_;
  Scratch outputs_;
};

/// The shared expert, up to its output product.
MlpColumns shared_expert(const MoeSpec& spec, Declarations& out);

}  // namespace shardwise
