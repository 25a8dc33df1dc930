#include "cuda/offload/host_products.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "cuda/sizes.hpp"

namespace shardwise::cuda {
namespace {

int widest_row(const Linear& layer) { return std::max(layer.weight.inputs, HostJob::result_width(layer)); }
int row_limit(const Linear& layer) { return layer.has_experts() ? kMostHostSlots : kMostHostRows; }

}  // namespace

HostProducts::HostProducts(Stream& stream, Backend& cpu, std::span<const OffloadedProduct> products,
                           MemoryLedger& ledger)
    : stream_(stream), cpu_(cpu) {
  size_t biases = 0;
  ScratchShape shape;
  for (const auto& [layer, rows_each] : products) {
    floats_ = std::max(floats_, std::min(kHostChannelFloats, size_t{1} * row_limit(layer) * widest_row(layer)));
    if (layer.bias != nullptr) biases = std::max<size_t>(biases, layer.weight.outputs);
    if (layer.weight.is_quantized()) shape.quantized_values = 1;
    shape.widest_input = std::max(shape.widest_input, layer.weight.inputs);
  }
  StepSize size;
  for (const OffloadedProduct& product : products) size.rows = std::max(size.rows, most_rows(product.layer));
  cpu_.reserve(size, shape);
  mailbox_ = pinned_memory(sizeof(Mailbox));
  counter_ = device_memory(sizeof(JobCounter), Use::Workspace, ledger);
  stream_.clear(counter_.data(), sizeof(JobCounter));
  tiles_ = pinned_memory(sizeof(ExpertTile) * kMostHostSlots);
  bias_ = pinned_memory(sizeof(float) * biases);
  inputs_ = pinned_memory(sizeof(float) * floats_);
  results_ = pinned_memory(sizeof(float) * floats_);
  inner_ = cpu_.allocate(sizeof(float) * floats_, Use::Workspace);
  channel_ = {.mailbox = mailbox_.data<Mailbox>(),
              .counter = counter_.data<JobCounter>(),
              .tiles = tiles_.data<ExpertTile>(),
              .bias = bias_.data<float>(),
              .inputs = inputs_.data<float>(),
              .results = results_.data<float>()};
  thread_ = std::thread([this] { watch(); });
}

HostProducts::~HostProducts() {
  is_stopping_ = true;
  calls_.add(1);
  thread_.join();
  std::atomic_ref(channel_.mailbox->done) = UINT64_MAX;  // No kernel waits any more.
}

int HostProducts::most_rows(const Linear& layer) const {
  return static_cast<int>(std::min<size_t>(row_limit(layer), floats_ / widest_row(layer)));
}

Seconds HostProducts::time(const Matrix& weight, int rows) {
  const auto start = std::chrono::steady_clock::now();
  cpu_.linear(dense_rows(channel_.inputs, DType::Float32, rows, weight.inputs), {.weight = weight},
              dense_rows(channel_.results, DType::Float32, rows, weight.outputs));
  return std::chrono::steady_clock::now() - start;
}

void HostProducts::post(const HostJob& job, Rows in, Rows out) {
  collect();
  post_job(stream_, channel_, job, in.columns(0, job.first.weight.inputs));
  awaited_ = out.columns(0, job.result_width());
}

void HostProducts::collect() {
  if (const std::optional<Rows> out = std::exchange(awaited_, {})) collect_job(stream_, channel_, *out);
}

void HostProducts::begin_step() {
  ++open_steps_;
  calls_.add(1);
}

void HostProducts::end_step() {
  --open_steps_;
  if (has_failed_) std::rethrow_exception(failure_);
}

void HostProducts::drain() const {
  Mailbox& mailbox = *channel_.mailbox;
  while (std::atomic_ref(mailbox.done).load() < std::atomic_ref(mailbox.posted).load()) std::this_thread::yield();
}

void HostProducts::watch() {
  constexpr std::chrono::microseconds kNap{50};  // While the GPU is at a long piece of work.
  Mailbox& mailbox = *channel_.mailbox;
  for (uint64_t done = 0; !is_stopping_;) {
    const uint64_t calls = calls_.value();
    const auto has_job = [&] { return std::atomic_ref(mailbox.posted).load() > done; };
    if (open_steps_ == 0 && !is_stopping_) calls_.wait(calls + 1);
    if (!spin_until(has_job, kManySpins) && !yield_until(has_job)) {
      while (open_steps_ > 0 && !is_stopping_ && !has_job()) std::this_thread::sleep_for(kNap);
      continue;
    }
    try {
      if (!has_failed_) run(mailbox.job);
    } catch (...) {
      failure_ = std::current_exception();
      has_failed_ = true;
    }
    std::atomic_ref(mailbox.done) = ++done;
  }
}

// The GPU's list has gaps, and smaller tiles than the CPU takes.
ExpertTiles HostProducts::join_tiles(int count) const {
  ExpertTiles joined{.tiles = channel_.tiles, .rows = kMostHostRows};
  for (const ExpertTile tile : std::span(channel_.tiles, count)) {
    if (tile.count <= 0) continue;
    ExpertTile& last = channel_.tiles[std::max(joined.count - 1, 0)];
    if (joined.count > 0 && last.expert == tile.expert && last.count + tile.count <= joined.rows) {
      last.count += tile.count;
    } else {
      channel_.tiles[joined.count++] = tile;
    }
  }
  return joined;
}

void HostProducts::run(HostJob job) {
  const auto rows = [&](void* data, int width) { return dense_rows(data, DType::Float32, job.rows, width); };
  const Rows in = rows(channel_.inputs, job.first.weight.inputs);
  const Rows results = rows(channel_.results, job.result_width());
  if (job.first.bias != nullptr) job.first.bias = bias_.data();
  job.first.tiles = job.second.tiles = join_tiles(job.first.tiles.count);
  if (job.second.weight.data == nullptr) return cpu_.linear(in, job.first, results);
  const Rows inner = rows(inner_.data(), job.second.weight.inputs);
  const Rows own = inner.columns(job.lead, HostJob::result_width(job.first));
  if (own.width < inner.width) std::fill_n(inner.row<float>(0), ptrdiff_t{inner.count} * inner.width, 0.0F);
  cpu_.linear(in, job.first, own);
  cpu_.linear(inner, job.second, results);
}

}  // namespace shardwise::cuda
