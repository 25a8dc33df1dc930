#include "cuda/offload/offloader.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <charconv>

#include "backend/cost_rates.hpp"
#include "core/host.hpp"

namespace shardwise::cuda {
namespace {

std::optional<int> forced_cpu_rows() {
  const auto text = environment("SHARDWISE_OFFLOAD_ROWS");
  if (!text) return {};
  int rows = -1;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, rows).ptr == end && rows >= 0 && rows <= kMostHostRows) return rows;
  fail(ErrorKind::Config, "SHARDWISE_OFFLOAD_ROWS=", *text, " is out of range; use 0 to ", kMostHostRows,
       ", or unset it");
}

bool can_pin_in_place() {
  int ordinal = 0;
  int can = 0;
  check(cudaGetDevice(&ordinal), "name the current GPU");
  check(cudaDeviceGetAttribute(&can, cudaDevAttrCanUseHostPointerForRegisteredMem, ordinal), "describe the GPU");
  return can != 0;
}

size_t bytes_of(const Matrix& matrix) {
  return (matrix.row_bytes() + sizeof(float) * matrix.scales.count) * matrix.outputs;
}

/// Hands out one piece after another of a format's larger matrices, so that none is in a cache.
class Samples {
 public:
  Samples(std::span<const OffloadedProduct> products, WeightFormat format) {
    for (const OffloadedProduct& product : products) {
      if (product.layer.weight.format == format) matrices_.push_back(product.layer.weight);
    }
    const size_t largest = bytes_of(std::ranges::max(matrices_, {}, bytes_of));
    std::erase_if(matrices_, [&](const Matrix& matrix) { return bytes_of(matrix) < largest / 2; });
  }

  Matrix next() {
    constexpr size_t kBytes = 32 << 20;
    constexpr int kMostOutputs = 16384;
    const Matrix& matrix = matrices_[index_ % matrices_.size()];
    const int count = std::min({matrix.outputs, padded(static_cast<int>(kBytes / matrix.row_bytes())), kMostOutputs});
    const size_t piece = index_++ / matrices_.size() % (matrix.outputs / count);
    return matrix.rows(static_cast<int>(piece) * count, count);
  }

 private:
  std::vector<Matrix> matrices_;
  size_t index_ = 0;
};

}  // namespace

// The CPU's own memory has huge pages, which the threads that fill it touch first. CUDA's has neither.
Buffer Offloader::allocate(size_t bytes) {
  const auto held = std::make_shared<Allocation>();
  if (can_pin_in_place()) {
    *held = {cpu_->allocate(bytes, Use::Weights), bytes};
    unpinned_.push_back(held);
  } else {
    held->memory = pinned_memory(bytes);
  }
  return ledger_.track(held->memory.data(), bytes, Use::HostWeights, [this, held](std::byte* data) {
    idle_cpu();
    if (held->is_pinned) cudaHostUnregister(data);
  });
}

void Offloader::pin() {
  for (; !unpinned_.empty(); unpinned_.pop_back()) {
    const std::shared_ptr<Allocation> held = unpinned_.back().lock();
    if (!held) continue;
    madvise(held->memory.data(), held->bytes, MADV_DONTFORK);  // A fork copies pinned pages at once.
    check(cudaHostRegister(held->memory.data(), held->bytes, cudaHostRegisterPortable | cudaHostRegisterMapped),
          str_cat("pin ", format_bytes(held->bytes), " on the host").c_str());
    held->is_pinned = true;
  }
}

Backend& Offloader::idle_cpu() {
  cudaStreamSynchronize(stream_.handle());
  if (streamer_) streamer_->drain();
  if (host_) host_->drain();
  return *cpu_;
}

// A thread that is slow to wake must not decide, so each count gets several tries, and one loss does not end the
// search. A lone row, which is most of decoding, stays with the CPU unless that is clearly slower.
int Offloader::measure_cpu_rows(WeightFormat format, double bus_rate) {
  Samples samples(products_, format);
  int most = 0;
  int losses = 0;
  for (const int rows : {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, kMostHostRows}) {
    const int tries = rows == 1 ? 16 : 4;
    const double rate = rows == 1 ? bus_rate / 1.5 : bus_rate;
    bool wins = false;
    for (int attempt = 0; attempt < tries && !wins; ++attempt) {
      Matrix sample = samples.next();
      while (rows > host_->most_rows({.weight = sample}) && sample.outputs > kTile)
        sample.outputs = padded(sample.outputs / 2);
      wins = rows <= host_->most_rows({.weight = sample}) &&
             host_->time(sample, rows).count() < static_cast<double>(bytes_of(sample)) / rate;
    }
    losses = wins ? 0 : losses + 1;
    if (wins) most = rows;
    if (losses == 2) break;
  }
  return most;
}

std::string Offloader::plan(const std::vector<OffloadedProduct>& products) {
  if (streamer_) return "";
  products_ = products;
  streamer_.emplace(stream_, products_, cpu_->traits().pairs_bfloat16);
  const std::optional<int> forced = forced_cpu_rows();
  if (gemm_.reproducible() || forced == 0 || products_.empty()) return "offloaded weights stream";
  host_.emplace(stream_, *cpu_, products_, ledger_);
  const double bus_rate = forced ? 0 : measure_bus_rate();
  for (const OffloadedProduct& product : products_) {
    const WeightFormat format = product.layer.weight.format;
    if (!cpu_rows_.contains(format)) cpu_rows_[format] = forced ? *forced : measure_cpu_rows(format, bus_rate);
  }
  const auto largest = std::ranges::max(products_, {}, [](const auto& each) { return bytes_of(each.layer.weight); });
  return str_cat("offloaded weights take up to ", cpu_rows_[largest.layer.weight.format], " rows on the ",
                 cpu_->traits().description);
}

// They stand for the host's weights, which take nearly all of a step's time. Measured rates would let runs differ.
CostRates Offloader::cost_rates(CostRates of_gpu, DType dtype) const {
  if (host_) return cpu_->cost_rates(dtype);
  for (float* rate : {&of_gpu.weight_row, &of_gpu.quantized_row, &of_gpu.second_row, &of_gpu.block, &of_gpu.checking,
                      &of_gpu.host_wait})
    *rate /= CostRates::kHostSlowness;
  return of_gpu;
}

void Offloader::reserve(const StepSize& size, const ScratchShape& shape) {
  if (streamer_) streamer_->reserve(size, shape, ledger_);
}

void Offloader::begin_step() {
  if (host_) host_->begin_step();
}

void Offloader::end_step() {
  if (host_) host_->end_step();
}

bool Offloader::suits_cpu(const Linear& layer, int rows) const {
  return host_ && host_->can_take(layer, rows) &&
         rows <= cpu_rows_.at(layer.weight.format) * std::min(count_experts(layer), rows);
}

// Without `reproducible` there is one part, in any order.
void Offloader::multiply(Rows in, const Linear& layer, const SumOrder* order, Partials out) {
  if (in.count == 0 || layer.outputs() == 0) return;
  if (suits_cpu(layer, in.count)) {
    host_->post({.first = layer, .rows = in.count}, in, out.first);
    return host_->collect();
  }
  const auto comes = [&](const Linear& later, int rows) { return !suits_cpu(later, rows); };
  streamer_->run(layer, in.count, comes, [&](const Linear& band, int column) {
    const Rows results = out.first.columns(column, HostJob::result_width(band));
    order != nullptr ? gemm_.linear_partials(in, band, *order, {results, out.count}) : gemm_.linear(in, band, results);
  });
}

void Offloader::run_on_host(const MlpProducts& job, FunctionRef<void()> meanwhile) {
  host_->post({.first = job.up, .second = job.down, .lead = job.lead, .rows = job.in.count}, job.in, job.out);
  meanwhile();
  host_->collect();
}

}  // namespace shardwise::cuda
