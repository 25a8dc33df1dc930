#include "cuda/uploader.hpp"

#include <algorithm>
#include <utility>

#include "backend/patches.hpp"
#include "cuda/gemm/tile_packing.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kMaxThreads = 16;
constexpr size_t kBandBytes = 2 << 20;
constexpr size_t kLeastBandBytes = 128 << 10;

}  // namespace

Uploader::Uploader(int ordinal, cudaStream_t stream, int threads)
    : ordinal_(ordinal), stream_(stream), pool_(std::min(threads, kMaxThreads)), bands_(pool_.size()) {}

Uploader::~Uploader() { cudaStreamSynchronize(stream_); }

Uploader::Band& Uploader::free_band(int member, size_t bytes) {
  check(cudaSetDevice(ordinal_), "select the GPU");
  std::swap(bands_[member][0], bands_[member][1]);
  Band& band = bands_[member][0];
  if (!band.copied) band.copied = make_event();
  check(cudaEventSynchronize(band.copied.get()), "copy weights");
  if (band.bytes < bytes) {
    band.bytes = std::max(kBandBytes, bytes);
    band.memory = pinned_memory(band.bytes);
  }
  return band;
}

// A patch's blocks lie in the second half of the band on their way to tiles in the first.
void Uploader::upload_patches(PatchReader read, const Matrix& to) {
  const Patches patches(to);
  pool_.for_each(patches.count(), [&](int task, int member) {
    const Range rows = patches.rows(task);
    const Range blocks = patches.blocks(task);
    const Band& band = free_band(member, size_t{2} * Patches::kBytes);
    const StoredRows patch = block_rows(band.memory.data() + Patches::kBytes, to.format, rows.size(), blocks.size());
    read(rows.begin, blocks.begin, patch);
    pack_tiles(patch, band.memory.data());
    const size_t run = kTileBlocks * size_of(patch.dtype) * patch.width;
    check(cudaMemcpy2DAsync(patches.place(task), patches.pitch(), band.memory.data(), run, run,
                            patch.count / kTileBlocks, cudaMemcpyDefault, stream_),
          "copy weights");
    check(cudaEventRecord(band.copied.get(), stream_), "copy weights");
  });
}

// Most of the time goes to faulting in the pages of `to`, which the threads do side by side.
void Uploader::download(const std::byte* from, std::span<std::byte> to) {
  pool_.for_each(static_cast<int>(ceil_div(to.size(), kBandBytes)), [&](int task, int member) {
    const size_t first = task * kBandBytes;
    const size_t bytes = std::min(kBandBytes, to.size() - first);
    const Band& band = free_band(member, bytes);
    check(cudaMemcpyAsync(band.memory.data(), from + first, bytes, cudaMemcpyDeviceToHost, stream_), "copy weights");
    check(cudaEventRecord(band.copied.get(), stream_), "copy weights");
    check(cudaEventSynchronize(band.copied.get()), "copy weights");
    std::copy_n(band.memory.data(), bytes, to.data() + first);
  });
}

void Uploader::fill_host_rows(RowReader read, const Matrix& to) {
  const auto band_rows = static_cast<int>(ceil_div(kBandBytes, to.row_bytes()));
  pool_.for_each(ceil_div(to.outputs, band_rows), [&](int task, int) {
    const int first = task * band_rows;
    read(first, to.rows_at(to.data + first * to.row_bytes(), std::min(band_rows, to.outputs - first)));
  });
}

void Uploader::upload(RowReader read, const Matrix& to) {
  const size_t row_bytes = to.row_bytes();
  const size_t share = row_bytes * ceil_div(to.outputs, pool_.size());  // So that a small matrix has work for all.
  const int unit = to.is_quantized() ? kTileBlocks : 1;
  const size_t most = to.is_quantized() ? kBandBytes / 4 : kBandBytes;  // Blocks and their tiles stay in the cache.
  const int band_rows =
      std::max(static_cast<int>(std::clamp(share, kLeastBandBytes, most) / row_bytes) / unit, 1) * unit;
  pool_.for_each(ceil_div(to.outputs, band_rows), [&](int task, int member) {
    const int first = task * band_rows;
    const int count = std::min(band_rows, to.outputs - first);
    const size_t lead = to.is_quantized() ? row_bytes * count : 0;  // As for a patch.
    const Band& band = free_band(member, lead + row_bytes * count);
    const StoredRows rows = to.rows_at(band.memory.data() + lead, count);
    read(first, rows);
    if (to.is_quantized()) pack_tiles(rows, band.memory.data());
    check(
        cudaMemcpyAsync(to.data + first * row_bytes, band.memory.data(), row_bytes * count, cudaMemcpyDefault, stream_),
        "copy weights");
    check(cudaEventRecord(band.copied.get(), stream_), "copy weights");
  });
}

}  // namespace shardwise::cuda
