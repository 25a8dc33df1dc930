#pragma once

#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "backend/collective.hpp"
#include "model/hidden_layout.hpp"
#include "model/shard_plan.hpp"
#include "model/weights.hpp"
#include "model/workspace.hpp"

namespace shardwise {

/// How the ranks' roundings relate.
enum class Arithmetic : uint8_t {
  Reproducible,  // The bits depend on neither the ranks nor the batch.
  Alike,         // Ranks get the same bits from the same inputs.
  Unlike,        // They run on unlike devices, so a value that each computes for itself can differ in its last bits.
};

/// The forward pass of one rank, for every family and back end. The referenced objects must outlive it.
class Transformer {
 public:
  Transformer(const ModelSpec& spec, const Shard& shard, DType dtype, Arithmetic arithmetic, Weights weights,
              Backend& backend, Collective& collective);

  /// Sizes the activations and the back end's scratch for steps up to `size`.
  void reserve(const StepSize& size);

  /// Runs the step's tokens through the model and samples its outputs. Every rank must call it. A rank that is
  /// given `hidden` fills it with the states that the batch asks for, as HiddenLayout describes.
  void forward(const Step& step, const Batch& batch, std::span<float> hidden);

  /// After the step: waits for it, and fills in the last state. That is kept out of forward(), which may be captured.
  void record_last_state(const Batch& batch, std::span<float> hidden);

 private:
  struct Pass : Step {
    const Batch& batch;
    std::span<float> hidden;
  };

  void embed(const Pass& step);
  void run_layer(const Pass& step, int index);
  void attend(const Pass& step, int index, Rows out);
  void run_experts(const Pass& step, int index, ResidualUpdate update);
  void adopt_from_rank_0(Rows dense);
  Partials project(Rows in, const Linear& layer, const SumOrder& order);
  void reduce_before_layer(const Pass& step, int index, Partials partials, ResidualUpdate update);
  void record(const Pass& step, int state, Rows from, int width);
  void produce_outputs(const Step& step);
  ResidualUpdate update(const Step& step, const Norm& norm, Vector bias = nullptr, Vector other_bias = nullptr) const;
  bool projects_embeddings() const { return spec_.embedding != spec_.hidden; }

  const ModelSpec& spec_;
  const Shard& shard_;
  Arithmetic arithmetic_;
  Weights weights_;
  Backend& backend_;
  Collective& collective_;
  Attention attention_;  // The fields that all layers share.
  Activations activations_;
  std::vector<std::byte> downloaded_;
};

}  // namespace shardwise
