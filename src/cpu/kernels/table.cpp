// Compiled once for each instruction set, with SHARDWISE_ISA naming it.
//
// A set that adds only one kind of product to another names that one as SHARDWISE_BASE_ISA. Its attention and its
// other products would compile to the same code, so it calls the base's.

#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/ceilings.hpp"
#include "cpu/kernels/key_scores.hpp"
#include "cpu/kernels/linear.hpp"
#include "cpu/kernels/norm.hpp"
#include "cpu/kernels/panel.hpp"
#include "cpu/kernels/recurrent.hpp"
#include "cpu/kernels/scan.hpp"

#ifdef __AVX512BF16__
#include "cpu/kernels/expanded_product.hpp"
#endif

#ifdef SHARDWISE_BASE_ISA
namespace shardwise::cpu::SHARDWISE_BASE_ISA {
extern const Kernels kKernels;
}
#endif

namespace shardwise::cpu::SHARDWISE_ISA {

#ifdef SHARDWISE_BASE_ISA
// Inlined, these lose the cases that go to the base, whose kernels are then not compiled.
[[gnu::always_inline]] inline void linear(const LinearTask& task);
[[gnu::always_inline]] inline void dense_linear(const LinearTask& task);

inline void own_or_base_linear(const LinearTask& task) {
  const Matrix& weight = task.layer.weight;
  const bool is_dense = weight.format == WeightFormat::Dense;
#ifdef __AVX512BF16__
  if (task.expands_codes) return sum_and_write(task, sum_leaf_of_expanded_pairs<kFp8Blocks>);  // No others expand.
  if (is_dense && weight.dtype == DType::BFloat16) return linear(task);
#else
  if (!is_dense && weight.format != WeightFormat::Fp8) return linear(task);
#endif
  SHARDWISE_BASE_ISA::kKernels.linear(task);
}

inline void base_attend(const AttentionTask& task) { SHARDWISE_BASE_ISA::kKernels.attend(task); }

constexpr auto kLinear = own_or_base_linear;
constexpr auto kAttend = base_attend;
#else
constexpr auto kLinear = linear;
constexpr auto kAttend = attend;
#endif

extern const Kernels kKernels;
const Kernels kKernels{.name = SHARDWISE_ISA_NAME,
                       .lanes = kLanes,
                       .linear = kLinear,
                       .write_outputs = write_outputs,
                       .add_panel = add_panel,
                       .round_to_bfloat16 = kHasPairs ? round_to_bfloat16 : nullptr,
                       .make_whole = make_whole,
#ifdef __AVX2__
                       .make_bytes = make_bytes,
                       .byte_code_bits = kSumsQuads ? 8 : 4,
#endif
                       .has_tiles = kHasTiles,
#ifdef __AMX_BF16__
                       .make_slabs = make_slabs,
#endif
                       .append = append,
                       .attend = kAttend,
                       .rotate_head = rotate_head,
                       .store_latent = store_latent,
                       .score_keys = score_keys,
                       .scan_head = scan_head,
                       .finish_scan = finish_scan,
                       .convolve_channels = convolve_channels,
                       .gate = gate_values,
                       .sum_squares = sum_squares,
                       .update_row = update_row,
                       .add_matrix_row = add_matrix_row,
                       .cap = cap_values,
                       .summarize = summarize,
                       .sum_exp = sum_exp,
                       .read = read,
                       .multiply_add = multiply_add};

}  // namespace shardwise::cpu::SHARDWISE_ISA
