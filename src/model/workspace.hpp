#pragma once

// The memory that one rank's forward pass works in. Allocation and planning read the same sizes.

#include "backend/backend.hpp"
#include "model/shard_plan.hpp"

namespace shardwise {

/// Memory for rows whose count changes from step to step.
struct ActivationBuffer {
  Rows all;
  Buffer buffer;

  Rows first(int count) const { return all.rows(0, count); }
  size_t bytes() const { return size_of(all.dtype) * all.count * all.width; }
};

struct Activations {
  Activations() = default;

  /// Sizes the buffers for steps up to `size`, and allocates nothing.
  Activations(const ModelSpec& spec, const Shard& shard, int rank, DType dtype, const StepSize& size);

  void allocate(Backend& backend);
  size_t bytes() const;

  ActivationBuffer residual;      // float32 [rows, hidden]
  ActivationBuffer normed;        // [rows, hidden]
  ActivationBuffer qkv;           // [rows, this rank's query, key and value heads]
  ActivationBuffer inner;         // [rows, this rank's attention output, then its MLP columns]
  ActivationBuffer narrow;        // [rows, embedding], only if embeddings are projected
  ActivationBuffer given;         // float32 [rows, embedding], only on rank 0 and once a caller has given embeddings
  ActivationBuffer angles;        // float32 [rows, 2 * rotary pairs]
  ActivationBuffer local_angles;  // The same, if layers with a window have their own
  ActivationBuffer selected;      // [outputs, hidden]
  ActivationBuffer logits;        // float32 [outputs, this rank's vocabulary; rank 0 has room for all of it]

  // For experts. A slot is one choice of one token.
  ActivationBuffer router_logits;   // float32 [rows, experts]
  ActivationBuffer routing;         // [6, slots] words: the three arrays of Choices, and then the tiles
  ActivationBuffer sorted;          // [slots, hidden]
  ActivationBuffer expert_inner;    // [slots, this rank's columns of an expert]
  ActivationBuffer expert_outputs;  // float32 [parts * slots, hidden]
};

ScratchShape scratch_shape(const ModelSpec& spec, const Shard& shard, int rank);

/// Bytes of a rank's keys and values for kPageTokens tokens, in all layers.
size_t page_bytes(const ModelSpec& spec, const Shard& shard, DType dtype);
size_t largest_page_bytes(const ModelSpec& spec, const ShardPlan& plan, DType dtype);

/// The workspace to hold for a step of size `needed`. Sizes rise in powers of two, so it soon stops moving.
StepSize covering(const StepSize& held, const StepSize& needed);

}  // namespace shardwise
