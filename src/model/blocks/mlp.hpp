#pragma once

#include <memory>

#include "model/block.hpp"

namespace shardwise {

/// An MLP's matrices, or those of several experts one below the other. A rank takes groups of columns.
class MlpColumns {
 public:
  /// With `experts`, each token makes `rows_each` rows.
  MlpColumns(const MlpSpec& spec, Declarations& out, int experts = 0, int rows_each = 1);

  const Split& split() const { return split_; }
  Assembly down_matrix(const Declarations& out) const;

  /// The up product. `inner` has the split's held columns.
  void forward(const StepContext& step, Rows in, Rows inner, ExpertTiles tiles = {}) const;

 private:
  std::string name(const Declarations& out, int expert, const char* module) const;

  const MlpSpec& spec_;
  int experts_;
  Split split_;
  Linear up_;
};

std::unique_ptr<Block> make_block(const MlpSpec& spec, Declarations& out);

}  // namespace shardwise
