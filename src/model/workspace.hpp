#pragma once

// The memory that one rank's forward pass works in. Allocation and planning read the same sizes.

#include <array>

#include "backend/backend.hpp"

namespace shardwise {

enum class Arena : uint8_t {
  Shared,     // Each block takes it over from the one before.
  Kept,       // Holds its values through a step, and starts as zeros.
  Logits,     // Sized by a step's outputs, and not by its tokens.
  WholeRows,  // Sized by the rows of logits that ranks gather whole. It starts as zeros, since spare rows travel too.
  Given,      // Sized by the tokens whose embeddings a caller gives.
};

/// The bytes of each arena, for each token or output of a step.
using ArenaSizes = std::array<size_t, 5>;

/// Rows that a part of the model has declared in an arena.
struct Scratch {
  DType dtype = DType::Float32;
  int width = 0;
  int rows_each = 1;  // For each token or output.
  Arena arena = Arena::Shared;
  size_t offset = 0;  // Likewise.
};

class Workspace {
 public:
  Workspace() = default;
  Workspace(const ArenaSizes& sizes, const StepSize& size, Backend& backend);

  static size_t bytes_for(const ArenaSizes& sizes, const StepSize& size);

  /// The rows of `count` tokens or outputs.
  Rows rows(const Scratch& scratch, int count) const;

 private:
  StepSize size_;
  std::array<Buffer, ArenaSizes{}.size()> arenas_;
};

/// The workspace to hold for a step of size `needed`. Sizes rise in powers of two, so it soon stops moving.
StepSize covering(const StepSize& held, const StepSize& needed);

}  // namespace shardwise
