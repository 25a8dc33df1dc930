#include "cuda/uploader.hpp"

#include <algorithm>
#include <utility>

namespace shardwise::cuda {
namespace {

constexpr int kMaxThreads = 16;
constexpr size_t kBandBytes = 2 << 20;

}  // namespace

Uploader::Uploader(int ordinal, cudaStream_t stream, int threads)
    : ordinal_(ordinal), stream_(stream), pool_(std::min(threads, kMaxThreads)), bands_(pool_.size()) {}

Uploader::~Uploader() { cudaStreamSynchronize(stream_); }

void Uploader::upload(RowReader read, const Matrix& to) {
  const size_t row_bytes = size_of(to.dtype) * to.inputs;
  const size_t share = row_bytes * ceil_div(to.outputs, pool_.size());  // So that a small matrix has work for all.
  const auto band_rows =
      static_cast<int>(std::max<size_t>(std::clamp(share, kBandBytes / 8, kBandBytes) / row_bytes, 1));
  pool_.for_each(ceil_div(to.outputs, band_rows), [&](int task, int member) {
    check(cudaSetDevice(ordinal_), "select the GPU");
    std::swap(bands_[member][0], bands_[member][1]);
    Band& band = bands_[member][0];
    if (!band.copied) band.copied = make_event();
    check(cudaEventSynchronize(band.copied.get()), "copy weights");

    const int first = task * band_rows;
    const int count = std::min(band_rows, to.outputs - first);
    if (band.bytes < row_bytes * count) {
      band.bytes = std::max(kBandBytes, row_bytes);
      band.memory = pinned_memory(band.bytes);
    }
    read(first, dense_rows(band.memory.data(), to.dtype, count, to.inputs));
    check(cudaMemcpyAsync(to.data + first * row_bytes, band.memory.data(), row_bytes * count, cudaMemcpyHostToDevice,
                          stream_),
          "copy weights");
    check(cudaEventRecord(band.copied.get(), stream_), "copy weights");
  });
}

}  // namespace shardwise::cuda
