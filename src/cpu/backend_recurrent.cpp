// The CPU back end's recurrent operations. Tasks are counted from the last sequence, so that prompts start first.

#include "cpu/backend.hpp"

namespace shardwise::cpu {

void CpuBackend::scan(const Step& step, const Scan& layer, Rows in, Rows out) {
  const int heads = layer.heads.size();
  pool_.for_each(step.sequence_count * heads, [&](int index, int member) {
    const int sequence = step.sequence_count - 1 - index / heads;
    const Range rows = step.sequences[sequence];
    const BatchRow& first = step.rows[rows.begin];
    kernels_.scan_head({.layer = &layer,
                        .head = index % heads,
                        .state = layer.state_of(step, first, index % heads),
                        .first_position = first.position,
                        .settled = step.settled(sequence, first.position, rows.size()),
                        .in = in.rows(rows.begin, rows.size()),
                        .out = out.rows(rows.begin, rows.size()),
                        .scratch = scratch(member)});
  });
  pool_.for_each(out.count,
                 [&](int row, int) { kernels_.finish_scan(layer, in.row<float>(row), out.row<float>(row)); });
}

void CpuBackend::short_conv(const Step& step, const ShortConv& layer, Rows in, Rows out) {
  const int slots = ceil_div(out.width, kConvChannels);
  pool_.for_each(step.sequence_count * slots, [&](int index, int member) {
    const Range rows = step.sequences[step.sequence_count - 1 - index / slots];
    const BatchRow& first = step.rows[rows.begin];
    kernels_.convolve_channels({.convolution = &layer.convolution,
                                .slot = index % slots,
                                .ring = reinterpret_cast<float*>(layer.state.slot(step, first, index % slots)),
                                .ring_rows = layer.state.ring_rows(),
                                .first_position = first.position,
                                .in = in.rows(rows.begin, rows.size()),
                                .out = out.rows(rows.begin, rows.size()),
                                .scratch = scratch(member)});
  });
}

}  // namespace shardwise::cpu
