// Stands in for this folder in a build without sm_90, where has_warpgroups() is never true.

#include "core/errors.hpp"
#include "cuda/attention/launchers.hpp"
#include "cuda/gemm/launchers.hpp"

namespace shardwise::cuda {
namespace {

[[noreturn]] void refuse() {
  fail(ErrorKind::Device, "this build lacks sm_90's kernels; install it with CUDAARCHS=90");
}

}  // namespace

void wgmma_gemm(Stream&, Rows, const Linear&, const SumOrder&, Rows, bool) { refuse(); }
void wgmma_quantized_gemm(Stream&, Rows, const Linear&, const SumOrder&, Rows, bool) { refuse(); }
void wgmma_fp8_gemm(Stream&, const Fp8Inputs&, const Linear&, Rows) { refuse(); }
void persistent_gemm(Stream&, Rows, const Linear&, Rows, bool) { refuse(); }
bool persistent_ordered_gemm(Stream&, Rows, const Linear&, const SumOrder&, Rows) { refuse(); }
void persistent_fp8_gemm(Stream&, const Fp8Inputs&, const Linear&, Rows, bool) { refuse(); }
void wgmma_attention(Stream&, const AttentionArguments&, int*) { refuse(); }

}  // namespace shardwise::cuda
