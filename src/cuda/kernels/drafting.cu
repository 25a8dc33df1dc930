// The small kernels between a drafter's passes. See backend/drafting.hpp.

#include "cuda/kernels/common.cuh"
#include "cuda/kernels/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kDraftThreads = 256;

/// A block takes a sequence.
__global__ void accept_kernel(Step step, Acceptance acceptance, const Range* checked, Rows states, Rows picked) {
  const auto sequence = static_cast<int>(blockIdx.x);
  const Range outputs = checked[sequence];
  begin_kernel();
  const int row = acceptance.settle(step, sequence, outputs, thread_index() == 0);
  if (!picked.empty()) copy_row(states.rows(row, 1), picked.rows(sequence, 1));
}

__global__ void place_kernel(Step step, const DraftRow* from, BatchRow* to, int count) {
  const int index = static_cast<int>(blockIdx.x) * kDraftThreads + thread_index();
  const DraftRow row = from[min(index, count - 1)];
  begin_kernel();
  if (index < count) to[index] = row.placed(step);
}

__global__ void add_kernel(Rows terms, Rows sums) {
  begin_kernel();
  const int column = 4 * (static_cast<int>(blockIdx.x) * kDraftThreads + thread_index());
  if (column >= sums.width) return;
  float* sum = sums.row<float>(static_cast<int>(blockIdx.y)) + column;
  store_float4(sum, load_float4(sum) + load_float4(terms.row<float>(static_cast<int>(blockIdx.y)) + column));
}

}  // namespace

void accept_drafts(Stream& stream, const Step& step, const Acceptance& acceptance, const Range* checked, Rows states,
                   Rows picked) {
  stream.launch(accept_kernel, {dim3(acceptance.sequences), kDraftThreads}, step, acceptance, checked, states, picked);
}

void place_rows(Stream& stream, const Step& step, const DraftRow* from, BatchRow* to, int count) {
  stream.launch(place_kernel, {dim3(ceil_div(count, kDraftThreads)), kDraftThreads}, step, from, to, count);
  stream.fence();  // Kernels read the rows, and older keys and values, before they wait for their inputs.
}

void add(Stream& stream, Rows terms, Rows sums) {
  stream.launch(add_kernel, {dim3(ceil_div(sums.width, 4 * kDraftThreads), sums.count), kDraftThreads}, terms, sums);
}

}  // namespace shardwise::cuda
