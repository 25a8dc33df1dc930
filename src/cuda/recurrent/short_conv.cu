// A gated short convolution. A thread takes one channel through a tile of a sequence's rows.

#include "cuda/recurrent/convolution.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kConvThreads = 128;
constexpr int kConvRows = 16;

/// Grid y is the tile and z the sequence. The first tile alone reads the ring, and so it alone writes there.
template <class T>
__global__ void short_conv_kernel(Step step, ShortConv layer, Rows in, Rows out) {
  pdl_launch_dependents();
  const int channel = static_cast<int>(blockIdx.x) * kConvThreads + thread_index();
  const Range rows = rows_of(step, static_cast<int>(blockIdx.z));
  const int first = rows.begin + static_cast<int>(blockIdx.y) * kConvRows;
  if (channel >= out.width || first >= rows.end) return;
  const BatchRow start = step.rows[rows.begin];
  T* ring = reinterpret_cast<T*>(layer.state.slot(step, start, channel / kConvChannels)) + channel % kConvChannels;
  const int ring_rows = layer.state.ring_rows();
  ConvChannel convolve;
  convolve.learn(layer.convolution, channel);
  if (blockIdx.y == 0) convolve.recall(ring, ring_rows, kConvChannels, start.position);
  pdl_wait();

  const auto part = [&](int row, int index) { return static_cast<float>(in.row<T>(row)[index * out.width + channel]); };
  const auto input = [&](int row) { return T(part(row, 0) * part(row, 1)); };
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    if (blockIdx.y > 0) convolve.earlier[i] = static_cast<float>(input(first - (kTaps - 1) + i));
  }
#pragma unroll 4
  for (int row = first; row < min(first + kConvRows, rows.end); ++row)
    out.row<T>(row)[channel] = T(convolve(static_cast<float>(input(row))) * part(row, 2));
  for (int row = max(rows.begin, rows.end - ring_rows); blockIdx.y == 0 && row < rows.end; ++row)
    ring[(start.position + row - rows.begin) % ring_rows * kConvChannels] = input(row);
}

}  // namespace

void short_conv(Stream& stream, const Step& step, const ShortConv& layer, Rows in, Rows out) {
  const dim3 grid(ceil_div(out.width, kConvThreads), ceil_div(step.max_query_len, kConvRows), step.sequence_count);
  with_type(in.dtype,
            [&]<class T>(T) { stream.launch(short_conv_kernel<T>, {grid, kConvThreads}, step, layer, in, out); });
}

}  // namespace shardwise::cuda
