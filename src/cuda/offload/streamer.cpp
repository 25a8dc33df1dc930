#include "cuda/offload/streamer.hpp"

#include <algorithm>

namespace shardwise::cuda {
namespace {

constexpr const char* kStreaming = "stream weights to the GPU";

Owned<cudaStream_t, cudaStreamDestroy> make_copier() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  return Owned<cudaStream_t, cudaStreamDestroy>(stream);
}

int first_row(const Linear& layer, Band band) { return band.items.begin * layer.outputs() + band.outputs.begin; }
size_t code_bytes(const Matrix& matrix) { return matrix.row_bytes() * matrix.outputs; }
size_t scale_bytes(const Matrix& matrix) { return sizeof(float) * matrix.scales.count * matrix.outputs; }
std::byte* after(const void* start, size_t bytes) {
  return static_cast<std::byte*>(const_cast<void*>(start)) + round_up(bytes, kBandAlignment);
}

/// A band in a buffer: its codes, and then its group scales. Its bias may follow.
Matrix band_in(const Buffer& memory, Matrix matrix, Band band) {
  matrix.data = memory.data();
  matrix.outputs = band.items.size() * band.outputs.size();
  matrix.is_offloaded = false;
  if (matrix.scales.data != nullptr)
    matrix.scales.data = reinterpret_cast<float*>(after(matrix.data, code_bytes(matrix)));
  return matrix;
}

/// With fewer slots, a good share of the experts has no token.
bool reads_all(const Linear& layer, int rows) {
  constexpr int kSlotsEach = 4;
  return !layer.has_experts() || rows >= kSlotsEach * count_experts(layer);
}

}  // namespace

Streamer::Streamer(Stream& stream, std::span<const OffloadedProduct> products, bool has_pairs)
    : stream_(stream), products_(products), has_pairs_(has_pairs), copier_(make_copier()) {
  for (int index = 0; index < std::ssize(products); ++index)
    product_of_.try_emplace(products[index].layer.weight.data, index);
}

void Streamer::drain() {
  cudaStreamSynchronize(copier_.get());
  ahead_.clear();
}

void Streamer::reserve(const StepSize& size, const ScratchShape& shape, MemoryLedger& ledger) {
  const StreamingBytes bytes(size, shape);
  tiles_ = {};
  if (shape.band_bytes != band_bytes_) {
    drain();
    band_bytes_ = 0;
    for (Landing& landing : landings_) landing.memory = {};
    staged_ = {};
    experts_ = {};
    for (Landing& landing : landings_) landing.memory = device_memory(bytes.band, Use::Workspace, ledger);
    staged_ = device_memory(bytes.band, Use::Workspace, ledger);
    experts_ = device_memory(bytes.experts, Use::Workspace, ledger);
    band_bytes_ = shape.band_bytes;
  }
  tiles_ = device_memory(bytes.tiles, Use::Workspace, ledger);
}

void Streamer::copy(const Linear& layer, Band band) {
  const Landing& landing = landings_[copies_++ % kLandingBands];
  const Matrix to = band_in(landing.memory, layer.weight, band);
  const Matrix from = layer.weight.rows(first_row(layer, band), to.outputs);
  cudaStream_t copier = copier_.get();
  check(cudaStreamWaitEvent(copier, landing.emptied.get()), kStreaming);
  check(cudaMemcpyAsync(to.data, from.data, code_bytes(to), cudaMemcpyHostToDevice, copier), kStreaming);
  if (from.scales.data != nullptr) {
    check(cudaMemcpyAsync(const_cast<float*>(to.scales.data), from.scales.data, scale_bytes(to), cudaMemcpyHostToDevice,
                          copier),
          kStreaming);
  }
  check(cudaEventRecord(landing.filled.get(), copier), kStreaming);
}

void Streamer::copy_ahead(int tokens, Comes comes) {
  while (ahead_.size() < kLandingBands && next_.product < std::ssize(products_)) {
    const Linear& layer = products_[next_.product].layer;
    const Bands bands = bands_of(layer);
    copy(layer, bands[next_.band]);
    ahead_.push_back(next_);
    if (++next_.band < bands.count()) continue;
    const auto is_copied = [&](const OffloadedProduct& later) {
      return comes(later.layer, tokens * later.rows_each) && reads_all(later.layer, tokens * later.rows_each);
    };
    const auto later = std::ranges::find_if(products_.subspan(next_.product + 1), is_copied);
    next_ = {static_cast<int>(std::to_address(later) - products_.data()), 0};
  }
}

Linear Streamer::stage(const Linear& layer, int rows, Band band, bool items_are_tiles, const Matrix& from,
                       int skipped) {
  Linear part = layer;
  part.weight = band_in(staged_, layer.weight, band);
  part.following = nullptr;
  part.following_bytes = 0;
  Repacking job{.from = from,
                .skipped = skipped,
                .has_pairs = has_pairs_ && from.dtype == DType::BFloat16,
                .outputs_each = layer.outputs(),
                .band = band,
                .to = part.weight};
  if (!layer.has_experts()) {
    if (layer.bias != nullptr) part.bias += size_of(from.dtype) * band.outputs.begin;
    repack(stream_, job);
    return part;
  }
  const int items = band.items.size();
  const BandTiles selected{
      .all = layer.tiles,
      .items = band.items,
      .items_are_tiles = items_are_tiles,
      .tiles = tiles_.data<ExpertTile>(),
      .count = items_are_tiles ? items : std::min(layer.tiles.count, items + rows / layer.tiles.rows),
      .experts = experts_.data<int32_t>()};
  part.outputs_each = band.outputs.size();
  part.tiles = {.tiles = selected.tiles, .count = selected.count, .rows = layer.tiles.rows};
  job.experts = selected.experts;
  if (layer.bias != nullptr) {
    job.bias = layer.bias;
    part.bias = job.gathered_bias = after(after(staged_.data(), code_bytes(part.weight)), scale_bytes(part.weight));
  }
  select_tiles(stream_, selected);
  repack(stream_, job);
  return part;
}

void Streamer::run(const Linear& layer, int rows, Comes comes, Multiply multiply) {
  const auto column = [&](Band band) { return band.outputs.begin / (layer.gated ? 2 : 1); };
  const auto listed = product_of_.find(layer.weight.data);
  const bool is_whole =
      listed != product_of_.end() && products_[listed->second].layer.weight.outputs == layer.weight.outputs;
  if (!is_whole || stream_.is_capturing() || !reads_all(layer, rows)) {
    const Bands bands(layer, layer.has_experts() ? layer.tiles.count : 1, band_bytes_);
    for (int index = 0; index < bands.count(); ++index)
      multiply(stage(layer, rows, bands[index], true, layer.weight, 0), column(bands[index]));
    return;
  }
  const Place start{listed->second, 0};
  const int tokens = ceil_div(rows, products_[start.product].rows_each);
  if (ahead_.empty() || ahead_.front() != start) {
    ahead_.clear();
    next_ = start;
    copy_ahead(tokens, comes);
  }
  const Bands bands = bands_of(layer);
  for (int index = 0; index < bands.count(); ++index) {
    const Band band = bands[index];
    const Landing& landing = oldest_landing();
    check(cudaStreamWaitEvent(stream_.handle(), landing.filled.get()), kStreaming);
    stream_.fence();
    const Linear part =
        stage(layer, rows, band, false, band_in(landing.memory, layer.weight, band), first_row(layer, band));
    check(cudaEventRecord(landing.emptied.get(), stream_.handle()), kStreaming);
    ahead_.pop_front();
    multiply(part, column(band));
    copy_ahead(tokens, comes);
  }
}

double measure_bus_rate() {
  constexpr size_t kBytes = 32 << 20;
  constexpr int kPasses = 5;
  const auto stream = make_copier();
  const Buffer from = pinned_memory(kBytes);
  const Buffer to = device_memory(kBytes);
  const Event start = make_event(cudaEventDefault);
  const Event stop = make_event(cudaEventDefault);
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    check(cudaEventRecord(start.get(), stream.get()), "time a copy");
    check(cudaMemcpyAsync(to.data(), from.data(), kBytes, cudaMemcpyHostToDevice, stream.get()), "time a copy");
    check(cudaEventRecord(stop.get(), stream.get()), "time a copy");
    check(cudaEventSynchronize(stop.get()), "time a copy");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "time a copy");
    best = std::max(best, 1000.0 * kBytes / milliseconds);
  }
  return best;
}

}  // namespace shardwise::cuda
