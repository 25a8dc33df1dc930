#pragma once

// The parts of a block that make attention sparse. Every rank holds them whole, and so chooses alike.

#include <optional>
#include <string>

#include "model/products.hpp"

namespace shardwise {

/// The block's rotary embedding, on heads of `head_dim`.
HeadTurn rotary_turn(const RotarySpec& rotary, int head_dim, RotaryLayout layout, bool rotates_last);

/// From the block's input to a key for each group of tokens.
class PooledKeyMaker {
 public:
  /// Adds its modules, whose names start with `prefix`, to `projection` from row `first` on. It completes `pool`.
  PooledKeyMaker(Declarations& out, const std::string& prefix, const KeyPool& pool, int head_dim,
                 Projection& projection, int first);

  const PooledKeys& keys() const { return pool_.keys; }
  int end() const { return first_ + pool_.inputs(); }  // Of its rows of the projection.

  void append(const StepContext& step, Rows projected, const float* angles) const;

 private:
  KeyPool pool_;
  int first_;
};

class Indexer {
 public:
  /// Its queries come from a projection of `query_rank` that the block makes, or with 0 from the block's input.
  Indexer(const IndexerSpec& spec, Declarations& out, const RotarySpec& rotary, int query_rank);
  Indexer(const Indexer&) = delete;  // Its products have been announced.
  Indexer& operator=(const Indexer&) = delete;
  ~Indexer() = default;

  /// Without the choice.
  SparseKeys keys() const { return {.ratio = spec_.ratio, .top_k = spec_.top_k}; }

  /// Adds the step's keys to its cache.
  void append(const StepContext& step) const;

  /// After that, chooses for each row.
  SparseKeys choose(const StepContext& step, Rows query_inputs = {}) const;

 private:
  const IndexerSpec& spec_;
  Scratch chosen_;
  Scratch angles_;
  HeadTurn query_turn_;
  std::optional<PooledKeyMaker> maker_;
  Projection from_input_;  // Keys, any weights of the heads, and the queries unless they have a product of their own.
  Projection from_rank_;
  Scratch projected_;
  int first_query_ = 0;
};

}  // namespace shardwise
