#pragma once

#include <vector>

#include "comm/collective.hpp"
#include "model/backend.hpp"
#include "model/shard_plan.hpp"
#include "model/weights.hpp"

namespace shardwise {

/// The forward pass of one rank, for every family and back end. The referenced objects must outlive it.
class Transformer {
 public:
  Transformer(const ModelSpec& spec, const Shard& shard, DType dtype, Weights weights, Backend& backend,
              Collective& collective);

  /// Bytes of this rank's keys and values for kPageTokens tokens, in all layers.
  size_t page_bytes() const { return attention_.layer_bytes() * spec_.layers.size(); }

  /// Sizes the activations and the back end's scratch for steps up to `size`.
  void reserve(const StepSize& size);

  /// Runs the step's tokens through the model and samples its outputs. Every rank must call it.
  void forward(const Step& step);

 private:
  /// Memory for rows whose count changes from step to step.
  struct Plane {
    Buffer buffer;
    Rows all;

    Rows first(int count) const { return all.rows(0, count); }
  };

  struct Activations {
    Plane residual;  // float32 [rows, hidden]
    Plane normed;    // [rows, hidden]
    Plane qkv;       // [rows, this rank's query, key and value heads]
    Plane inner;     // [rows, this rank's attention output, then its MLP columns]
    Plane narrow;    // [rows, embedding], only if embeddings are projected
    Plane angles;    // float32 [rows, 2 * rotary pairs]
    Plane selected;  // [outputs, hidden]
    Plane logits;    // float32 [outputs, this rank's vocabulary; rank 0 has room for all of it]
  };

  void embed(const Step& step);
  void run_layer(const Step& step, size_t index);
  void project_and_reduce(Rows in, const Matrix& weight, const SumOrder& order, const ResidualUpdate& update);
  void produce_outputs(const Step& step);
  ResidualUpdate update(const Step& step, const Norm& norm, Vector bias = nullptr, Vector other_bias = nullptr) const;
  bool projects_embeddings() const { return spec_.embedding != spec_.hidden; }

  const ModelSpec& spec_;
  const Shard& shard_;
  Weights weights_;
  Backend& backend_;
  Collective& collective_;
  Attention attention_;  // The fields that all layers share.
  Activations activations_;
};

}  // namespace shardwise
