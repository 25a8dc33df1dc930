#pragma once

#include <memory>

#include "model/block.hpp"

namespace shardwise {

/// An MLP's matrices, or those of several experts one below the other. A rank takes groups of columns.
class MlpColumns {
 public:
  struct Options {
    const char* prefix = "";  // Of its modules' names.
    int experts = 0;
    int rows_each = 1;  // For each token.
    int outer = 0;      // The width of its inputs and outputs, if it is not the model's.
  };

  MlpColumns(const MlpSpec& spec, Declarations& out) : MlpColumns(spec, out, {}) {}
  MlpColumns(const MlpSpec& spec, Declarations& out, const Options& options);
  MlpColumns(const MlpColumns&) = delete;  // Its product has been announced.
  MlpColumns& operator=(const MlpColumns&) = delete;
  ~MlpColumns() = default;

  const Split& split() const { return split_; }
  Assembly down_matrix(const Declarations& out) const;

  /// Declares the matrix of down_matrix(), and announces its product.
  void declare_down(Declarations& out, const Assembly& matrix, Linear& down, int rows_each = 1) const;

  /// Both products at once, if the back end hands them to the CPU: see Backend::run_on_host. The tiles are those of
  /// `down`.
  bool run_on_host(
      const StepContext& step, Rows in, const Linear& down, const AdapterTerm& down_adapters, Partials out,
      FunctionRef<void()> meanwhile = [] {}) const;

  /// The up product. `inner` has the split's held columns.
  void forward(const StepContext& step, Rows in, Rows inner, ExpertTiles tiles = {}) const;

 private:
  std::string role(const char* module) const;
  std::string name(const Declarations& out, int expert, const char* module) const;

  Options options_;
  Split split_;
  Linear up_;
  AdapterTerm adapters_;
};

std::unique_ptr<Block> make_block(const MlpSpec& spec, Declarations& out);

}  // namespace shardwise
