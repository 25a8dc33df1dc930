// Compiled once for each instruction set, with SHARDWISE_ISA naming it.

#include "cpu/kernels/attention.hpp"
#include "cpu/kernels/ceilings.hpp"
#include "cpu/kernels/linear.hpp"
#include "cpu/kernels/norm.hpp"
#include "cpu/kernels/scan.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

extern const Kernels kKernels;
const Kernels kKernels{.name = SHARDWISE_ISA_NAME,
                       .linear = linear,
                       .round_to_bfloat16 = kHasPairs ? round_to_bfloat16 : nullptr,
                       .make_whole = make_whole,
                       .has_tiles = kHasTiles,
#ifdef __AMX_BF16__
                       .split_inputs = split_inputs,
#endif
                       .append = append,
                       .attend = attend,
                       .update_row = update_row,
                       .add_matrix_row = add_matrix_row,
                       .cap = cap_values,
                       .summarize = summarize,
                       .sum_exp = sum_exp,
                       .read = read,
                       .multiply_add = multiply_add};

}  // namespace shardwise::cpu::SHARDWISE_ISA
