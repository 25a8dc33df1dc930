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
constexpr size_t kPassageBytes = 256 << 10;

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
                            patch.count / kTileBlocks, cudaMemcpyHostToDevice, stream_),
          "copy weights");
    check(cudaEventRecord(band.copied.get(), stream_), "copy weights");
  });
}

// Threads take turns to queue copies, so smaller bands would be slower. Blocks pass through a band's end, some at a
// time.
void Uploader::upload(RowReader read, const Matrix& to) {
  const size_t row_bytes = to.row_bytes();
  if (row_bytes == 0 || to.outputs == 0) return;
  const int unit = to.is_quantized() ? kTileBlocks : 1;
  const auto rows_in = [&](size_t bytes) { return std::max(static_cast<int>(bytes / row_bytes) / unit, 1) * unit; };
  const size_t passage = to.is_quantized() ? kPassageBytes : 0;
  const int most = rows_in(kBandBytes - passage);
  const int bands = round_up(ceil_div(to.outputs, most), pool_.size());  // So that all threads end together.
  const int band_rows = std::max(round_up(ceil_div(to.outputs, bands), unit), rows_in(kLeastBandBytes));
  const int at_once = to.is_quantized() ? rows_in(passage) : 0;
  pool_.for_each(ceil_div(to.outputs, band_rows), [&](int task, int member) {
    const int first = task * band_rows;
    const int count = std::min(band_rows, to.outputs - first);
    const Band& band = free_band(member, row_bytes * (count + at_once));
    if (!to.is_quantized()) read(first, to.rows_at(band.memory.data(), count));
    for (int done = 0; to.is_quantized() && done < count; done += at_once) {
      const StoredRows blocks = to.rows_at(band.memory.data() + row_bytes * count, std::min(at_once, count - done));
      read(first + done, blocks);
      pack_tiles(blocks, band.memory.data() + row_bytes * done);
    }
    check(cudaMemcpyAsync(to.data + first * row_bytes, band.memory.data(), row_bytes * count, cudaMemcpyHostToDevice,
                          stream_),
          "copy weights");
    check(cudaEventRecord(band.copied.get(), stream_), "copy weights");
  });
}

}  // namespace shardwise::cuda
