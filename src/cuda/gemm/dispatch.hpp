#pragma once

#include "cuda/gemm/cublaslt.hpp"
#include "cuda/gemm/launchers.hpp"
#include "cuda/sizes.hpp"

namespace shardwise::cuda {

/// Gives each linear layer to the kernel that suits the card, the type and the number of rows.
class GemmDispatch {
 public:
  GemmDispatch(Stream& stream, DType dtype, bool reproducible, const std::vector<std::string>& library_folders,
               MemoryLedger& ledger);

  /// The most rows that are sure to take only our own kernels, which a graph can hold.
  int own_rows() const { return own_rows_; }

  size_t library_version() const { return cublaslt_.version(); }
  bool reproducible() const { return reproducible_; }
  bool may_expand() const { return !reproducible_ && !has_tiles_; }
  bool may_round_inputs() const { return may_round_inputs_; }

  struct Scratch {
    std::byte* gated_product = nullptr;  // A gated layer's whole product.
    std::byte* expanded = nullptr;       // Some rows of a quantised matrix, or the parts of its product.
    size_t expanded_bytes = 0;
    std::byte* fp8_inputs = nullptr;
    int widest_fp8_input = 0;
    bool has_codes = false;  // Whether any matrix is quantised.
  };
  void use_scratch(Scratch scratch) { scratch_ = scratch; }

  /// For a tile of an expert.
  int most_expert_rows() const {
    const bool is_persistent = has_tiles_ && !reproducible_ && (!scratch_.has_codes || scratch_.widest_fp8_input > 0);
    return is_persistent ? kPersistentTokens : kPersistentTokens / 2;
  }

  /// As in Backend.
  void linear(Rows in, const Linear& layer, Rows out);
  void linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out);
  bool add_linear(Rows in, const Linear& layer, const SumOrder& order, Rows sums);

  /// Both in one kernel, for a lone row whose update is usual and has nothing to add. If it cannot, it returns false.
  bool norm_and_linear(const ResidualUpdate& update, const Linear& layer, Rows out);

  /// Where a kernel that is about to write `in` may leave it in fp8 too, for a product that follows at once. Its codes
  /// are null if that would be of no use.
  Fp8Inputs offer_fp8(Rows in);

 private:
  bool rounds_inputs(Rows in, const Linear& layer) const;
  Fp8Inputs rounded(Rows in);
  bool is_dense_row(Rows in, const Linear& layer) const;
  bool fills_gpu(Rows in, const Linear& layer) const;
  bool run_persistent(Rows in, const Linear& layer, Rows out, bool adds);
  bool run_ordered(Rows in, const Linear& layer, const SumOrder& order, Rows out, bool adds);
  bool expands(Rows in, const Matrix& weight) const;
  void run_own(Rows in, const Linear& layer, const SumOrder& order, Rows out);
  void run_expanded(Rows in, const Linear& layer, Rows out);
  void run_dense(Rows in, const Linear& layer, Rows out);

  Stream& stream_;
  CublasLt cublaslt_;
  bool reproducible_;
  bool has_tiles_;
  bool may_round_inputs_;
  int own_rows_;
  Scratch scratch_;
  Rows offered_;
  uint64_t offered_until_ = 0;  // The stream's position.
};

}  // namespace shardwise::cuda
