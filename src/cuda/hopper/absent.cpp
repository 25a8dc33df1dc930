// Stands in for this folder in a build without sm_90, where has_warpgroups() is never true. The names are
// qualified, so that one which differs from its declaration does not compile.

#include "core/errors.hpp"
#include "cuda/attention/launchers.hpp"
#include "cuda/gemm/launchers.hpp"

namespace shardwise {
namespace {

[[noreturn]] void refuse() {
  fail(ErrorKind::Device, "this build lacks sm_90's kernels; install it with CUDAARCHS=90");
}

}  // namespace

void cuda::wgmma_gemm(Stream&, Rows, const Linear&, const SumOrder&, Rows, bool) { refuse(); }
void cuda::wgmma_quantized_gemm(Stream&, Rows, const Linear&, const SumOrder&, Rows, bool) { refuse(); }
void cuda::wgmma_fp8_gemm(Stream&, const Fp8Inputs&, const Linear&, Rows) { refuse(); }
void cuda::persistent_gemm(Stream&, Rows, const Linear&, Rows, bool) { refuse(); }
bool cuda::persistent_ordered_gemm(Stream&, Rows, const Linear&, const SumOrder&, Rows, bool) { refuse(); }
void cuda::persistent_fp8_gemm(Stream&, const Fp8Inputs&, const Linear&, Rows, bool) { refuse(); }
void cuda::wgmma_attention(Stream&, const AttentionArguments&, int*) { refuse(); }

}  // namespace shardwise
