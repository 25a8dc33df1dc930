#pragma once

#include "cuda/blas.hpp"
#include "cuda/kernels.hpp"

namespace shardwise::cuda {

/// Gives each linear layer to the kernel that suits the card, the type and the number of rows.
class Products {
 public:
  Products(Queue& queue, DType dtype, bool reproducible, const std::vector<std::string>& library_folders,
           MemoryLedger& ledger);

  /// The most rows that are sure to take only our own kernels, which a graph can hold.
  int own_rows() const { return own_rows_; }

  bool reproducible() const { return reproducible_; }

  /// As in Backend. `scratch` has room for a gated layer's whole product.
  void linear(Rows in, const Linear& layer, Rows out, std::byte* scratch);
  void linear_partials(Rows in, const Matrix& weight, const SumOrder& order, Partials out);

 private:
  void run_own(Rows in, const Linear& layer, const SumOrder& order, Rows out);

  Queue& queue_;
  Blas blas_;
  bool reproducible_;
  bool has_tiles_;
  int own_rows_;
};

}  // namespace shardwise::cuda
