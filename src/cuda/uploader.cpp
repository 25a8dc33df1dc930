#include "cuda/uploader.hpp"

#include <algorithm>
#include <utility>

#include "cuda/gemm/tiles.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kMaxThreads = 16;
constexpr size_t kBandBytes = 2 << 20;

}  // namespace

Uploader::Uploader(int ordinal, cudaStream_t stream, int threads)
    : ordinal_(ordinal), stream_(stream), pool_(std::min(threads, kMaxThreads)), bands_(pool_.size()) {}

Uploader::~Uploader() { cudaStreamSynchronize(stream_); }

void Uploader::upload(RowReader read, const Matrix& to) {
  const size_t row_bytes = to.row_bytes();
  const size_t share = row_bytes * ceil_div(to.outputs, pool_.size());  // So that a small matrix has work for all.
  const int unit = to.is_quantized() ? kTileBlocks : 1;
  const size_t most = to.is_quantized() ? kBandBytes / 4 : kBandBytes;  // Blocks are held again on their way to tiles.
  const int band_rows =
      std::max(static_cast<int>(std::clamp(share, kBandBytes / 8, most) / row_bytes) / unit, 1) * unit;
  pool_.for_each(ceil_div(to.outputs, band_rows), [&](int task, int member) {
    check(cudaSetDevice(ordinal_), "select the GPU");
    std::swap(bands_[member][0], bands_[member][1]);
    Band& band = bands_[member][0];
    if (!band.copied) band.copied = make_event();
    check(cudaEventSynchronize(band.copied.get()), "copy weights");

    const int first = task * band_rows;
    const int count = std::min(band_rows, to.outputs - first);
    if (band.bytes < row_bytes * count) {
      band.bytes = std::max(kBandBytes, row_bytes * unit);
      band.memory = pinned_memory(band.bytes);
    }
    std::vector<std::byte> blocks(to.is_quantized() ? row_bytes * count : 0);
    const StoredRows rows = to.rows_at(to.is_quantized() ? blocks.data() : band.memory.data(), count);
    read(first, rows);
    if (to.is_quantized()) tile_layout(to.format).pack(rows, band.memory.data());
    check(cudaMemcpyAsync(to.data + first * row_bytes, band.memory.data(), row_bytes * count, cudaMemcpyHostToDevice,
                          stream_),
          "copy weights");
    check(cudaEventRecord(band.copied.get(), stream_), "copy weights");
  });
}

}  // namespace shardwise::cuda
