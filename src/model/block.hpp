#pragma once

#include <optional>

#include "backend/collective.hpp"
#include "model/adapter_term.hpp"
#include "model/declarations.hpp"

namespace shardwise {

/// How the ranks' roundings relate.
enum class Arithmetic : uint8_t {
  Reproducible,  // The bits depend on neither the ranks nor the batch.
  Alike,         // Ranks get the same bits from the same inputs.
  Unlike,        // They run on unlike devices, so a value that each computes for itself can differ in its last bits.
};

/// What a block adds to the residual: the sum of all ranks' partials, each row times its scale if there are any.
struct BlockOutput {
  Partials partials;
  int terms = 1;  // See ResidualUpdate.
  const float* scales = nullptr;
};

/// A step, and the rank that runs it.
struct StepContext : Step {
  const Batch& batch;
  Backend& backend;
  Collective& collective;
  const Workspace& workspace;
  Arithmetic arithmetic;
  Rows residual;  // float32
  Rows normed;    // The input of the present block.
  Rows streams;   // Those of the residual, if it has several. `residual` then only serves all-reduces.
  Rows embedded;  // The tokens' embeddings, if a block needs them.

  /// Set if the present block's result joins the residual as it is, with no more than this bias.
  std::optional<Vector> plain_bias;

  Rows scratch(const Scratch& declared) const { return workspace.rows(declared, row_count); }

  /// Room for partial sums of the residual. A model and its drafter may differ in its width.
  Partials partials() const { return collective.partials(row_count).narrowed(residual.width); }

  /// One of the drafter's passes in this step.
  StepContext start_pass(const DraftPass& pass) const;

  ResidualUpdate update(const Norm& norm, const BlockOutput& output = {}) const {
    return {.residual = residual, .normed = normed, .norm = norm, .terms = output.terms, .scales = output.scales};
  }

  /// Partial sums whose all-reduce restores `rows` exactly, given those of them that the rank owns.
  BlockOutput from_owners(Rows owned) const;

  /// Gives all ranks rank 0's words, where a near tie could otherwise make them choose differently.
  void agree_on(Rows dense) const;

  /// A block's output product.
  BlockOutput project(Rows inner, const Linear& layer, const SumOrder& order, const AdapterTerm& adapters = {}) const {
    const Partials sums = partials();
    adapters.linear_partials(*this, inner, layer, order, sums);
    return {sums};
  }

  /// The same as the last thing that a block does. The product may go straight into the residual, and leave no
  /// partials.
  BlockOutput conclude(Rows inner, const Linear& layer, const SumOrder& order, const AdapterTerm& adapters) const;
};

/// What the all-reduces on either side of a block apply for it.
struct BlockEdges {
  Norm norm;
  Vector biases[2] = {nullptr, nullptr};
  Norm output_norm;
};

/// What a block that mixes tokens has after its heads or channels: their product, and its edges.
class MixerOutput {
 public:
  /// It must not move, and is declared after the block's other products.
  void declare(Declarations& out, const Split& split, const Assembly& matrix, bool has_bias, BlockEdges& edges);

  /// Where the rank's own heads or channels go.
  Rows inputs(const StepContext& step) const { return step.scratch(inner_).columns(split_.lead, split_.width); }
  BlockOutput forward(const StepContext& step) const {
    return step.conclude(step.scratch(inner_), layer_, split_.order, adapters_);
  }

 private:
  Split split_;
  Scratch inner_;
  Linear layer_;
  AdapterTerm adapters_;
};

/// One rank's part of a block. Its constructor declares its weights, their split, its scratch and its state.
class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  /// From `step.normed` to this rank's partial sums. It only queues work. An NgramSpec's adds to `step.streams`
  /// instead.
  virtual BlockOutput forward(const StepContext& step) const = 0;

  /// Whether forward() begins with a linear layer of `step.normed`, in a step without adapters.
  virtual bool starts_with_linear() const { return false; }

  /// Only what forward() adds to the KV cache. That is all that draft heads need of the rows that they follow.
  virtual void append(const StepContext& /*step*/) const {}

  const BlockEdges& edges() const { return edges_; }

 protected:
  BlockEdges edges_;
};

}  // namespace shardwise
