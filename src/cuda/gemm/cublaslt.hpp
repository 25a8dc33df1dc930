#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/ops.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

/// Large matrix products through cuBLASLt. The library is opened at run time, so that a CUDA build imports
/// without it and shares the copy that PyTorch has loaded.
class CublasLt {
 public:
  /// Takes a copy that is already loaded, else looks in `folders`, then where the system does.
  CublasLt(const std::vector<std::string>& folders, int card, MemoryLedger& ledger);
  ~CublasLt();
  CublasLt(const CublasLt&) = delete;
  CublasLt& operator=(const CublasLt&) = delete;

  size_t version() const;

  /// Whether multiply() can apply this layer's bias and activation itself.
  static bool can_fuse(const Linear& layer, DType out);

  /// out = the layer applied to `in`, summed in float32 in an order of the library's choosing.
  void multiply(Stream& stream, Rows in, const Linear& layer, Rows out);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwise::cuda
