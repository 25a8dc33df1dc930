#include "runtime/devices.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <set>
#include <string_view>

#include "core/errors.hpp"
#include "core/host.hpp"
#include "cpu/backend.hpp"
#include "cpu/open.hpp"
#include "cuda/open.hpp"
#include "cuda/sizes.hpp"

namespace shardwise {
namespace {

int gpu_ordinal(const std::string& name) {
  constexpr std::string_view kPrefix = "cuda:";
  int ordinal = -1;
  const char* end = name.data() + name.size();
  if (name.starts_with(kPrefix) && std::from_chars(name.data() + kPrefix.size(), end, ordinal).ptr == end &&
      ordinal >= 0) {
    return ordinal;
  }
  if (name == "cpu") fail(ErrorKind::Config, "device mixes \"cpu\" with GPUs; put every rank on the same kind");
  fail(ErrorKind::Config, "device \"", name, R"(" is unknown; use "cpu", "cuda" or "cuda:N")");
}

/// Each rank's GPU, or nothing if the ranks are on the CPU.
std::vector<int> gpu_ordinals(const DeviceOptions& options) {
  if (std::ranges::count(options.names, "cpu") == std::ssize(options.names)) return {};
  std::vector<int> ordinals(options.names.size());
  std::ranges::transform(options.names, ordinals.begin(), gpu_ordinal);
  return ordinals;
}

int total_threads(const DeviceOptions& options) {
  constexpr int kMaxThreads = 4096;
  if (options.threads < 0 || options.threads > kMaxThreads) {
    fail(ErrorKind::Config, "threads=", options.threads, " is out of range; use 1 to ", kMaxThreads);
  }
  return options.threads > 0 ? options.threads : Host().cores();
}

void check_gpu_limit(const char* owner, const char* name, int size, int most) {
  if (size <= most) return;
  fail(ErrorKind::Config, "the ", owner, "'s ", name, " is ", size, ", and the GPU kernels go up to ", most,
       "; use device=\"cpu\"");
}

void check_gpu_limits(const ModelSpec& spec, const char* owner) {
  const auto limit = [&](const char* name, int size, int most) { check_gpu_limit(owner, name, size, most); };
  limit("hidden size", spec.hidden, cuda::kMaxHidden);
  for (const AttentionSpec* block : spec.all<AttentionSpec>()) limit("head size", block->head_dim, cuda::kMaxHeadSize);
  for (const LatentAttentionSpec* block : spec.all<LatentAttentionSpec>()) {
    limit("head size", block->key_dim, cuda::kMaxHeadSize);
    limit("latent size", block->latent, cuda::kMaxHeadSize);
    limit("latent with its rotary key", padded(block->latent) + 2 * static_cast<int>(block->rotary.frequencies.size()),
          cuda::kMaxKeySize);
  }
  for (const AttentionSpec* block : spec.all<AttentionSpec>())
    limit("head size under sparse attention", block->indexer.top_k > 0 ? block->head_dim : 0, cuda::kMaxUsualHeadSize);
  for (const auto* block : spec.all<CompressedAttentionSpec>()) limit("head size", block->head_dim, cuda::kMaxHeadSize);
  for (const IndexerSpec* part : spec.all<IndexerSpec>())
    limit("index head size", part->head_dim, cuda::kMaxIndexHeadSize);
  for (const NgramSpec* block : spec.all<NgramSpec>())
    limit("n-gram width", static_cast<int>(block->sizes.size()) * padded(block->head_dim), cuda::kMaxHidden);
  for (const ScanSpec* block : spec.all<ScanSpec>()) {
    limit("recurrent head size", std::max(block->key_dim, block->value_dim), cuda::kMaxScanSize);
    limit("padded state of a recurrent head",
          padded(block->key_dim) * static_cast<int>(std::bit_ceil(static_cast<unsigned>(padded(block->value_dim)))),
          cuda::kMaxScanState);
  }
}

}  // namespace

bool DeviceOptions::on_gpu() const { return !gpu_ordinals(*this).empty(); }

bool DeviceOptions::has_unified_memory() const { return std::ranges::any_of(gpu_ordinals(*this), cuda::is_integrated); }

// Ranks move in step, so a spare thread on one of them would help nobody.
int DeviceOptions::threads_per_rank() const {
  return std::max(1, total_threads(*this) / static_cast<int>(names.size()));
}

void DeviceOptions::validate() const {
  constexpr double kMaxTimeout = 1e9;  // Still fits a count of nanoseconds.
  if (const double seconds = timeout.count(); std::isnan(seconds) || seconds <= 0 || seconds > kMaxTimeout) {
    fail(ErrorKind::Config, "timeout=", seconds, " is out of range; use a positive number of seconds, up to ",
         kMaxTimeout);
  }
  if (names.empty() || (!process_group->is_alone() && names.size() > 1)) {
    fail(ErrorKind::Config, "this process was given ", names.size(), " devices; name one for each of its ranks");
  }
  if (memory && usable_memory(*memory, on_gpu()) == 0) {
    fail(ErrorKind::Config, "memory=", format_bytes(*memory), " leaves nothing for the model",
         on_gpu() ? str_cat(", since CUDA itself takes up to ", format_bytes(cuda::kRuntimeBytes)) : "",
         "; allow more");
  }
  gpu_ordinals(*this);
  total_threads(*this);
}

void DeviceOptions::validate_stages() const {
  if (stages >= 1 && ranks() % stages == 0) return;
  fail(ErrorKind::Config, ranks(), " devices cannot form pp=", stages, " equal stages; use a pp that divides them");
}

FreeMemory free_memory_of(const std::string& name) {
  return name == "cpu" ? FreeMemory{name, name, Host().free_bytes()} : cuda::free_memory_of_gpu(gpu_ordinal(name));
}

void check_device_limits(const DraftSpec& drafter, const ModelSpec& spec, const DeviceOptions& options) {
  if (!options.on_gpu()) return;
  check_gpu_limits(drafter.model, "drafter");
  if (drafter.tap_norm == TapNorm::Joint)
    check_gpu_limit("drafter", "norm of all its inputs", static_cast<int>(drafter.taps.size()) * spec.hidden,
                    cuda::kMaxHidden);
}

std::vector<RankDevice> open_devices(const ModelSpec& spec, const ShardPlan& plan, const DeviceOptions& options) {
  if (options.on_gpu()) {
    check_gpu_limits(spec, "model");
    return cuda::open_devices(plan.collectives(), {.ordinals = gpu_ordinals(options),
                                                   .process_group = options.process_group,
                                                   .stages = options.stages,
                                                   .dtype = options.dtype,
                                                   .reproducible = options.reproducible,
                                                   .threads_per_rank = options.threads_per_rank(),
                                                   .timeout = options.timeout,
                                                   .library_folders = options.library_folders});
  }
  return cpu::open_devices(plan.collectives(), {.process_group = options.process_group,
                                                .stages = options.stages,
                                                .threads_per_rank = options.threads_per_rank(),
                                                .reproducible = options.reproducible,
                                                .timeout = options.timeout});
}

std::unique_ptr<Backend> open_cpu_beside(const Backend& gpu, const DeviceOptions& options) {
  return std::make_unique<cpu::CpuBackend>(options.threads_per_rank(), std::nullopt, false, gpu.traits().gate_group);
}

double measure_bus_rate(const DeviceOptions& options) {
  return cuda::measure_bus_rate(gpu_ordinal(options.names.at(0)));
}

double measure_gpu_read_rate(const DeviceOptions& options) {
  const std::vector<int> ordinals = gpu_ordinals(options);
  double rate = 0;
  for (const int ordinal : std::set(ordinals.begin(), ordinals.end())) rate += cuda::measure_read_rate(ordinal);
  return rate;
}

}  // namespace shardwise
