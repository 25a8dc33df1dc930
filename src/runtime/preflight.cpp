#include "runtime/preflight.hpp"

#include <algorithm>
#include <sstream>
#include <type_traits>

#include "core/checksum.hpp"
#include "core/errors.hpp"
#include "load/spec_json.hpp"
#include "runtime/misfit.hpp"

namespace shardwise {
namespace {

/// A few values of every tensor, which is enough to tell two trainings or two random starts apart.
uint64_t sample_weights(const CanonicalTensors& tensors, const SourceTensors& sources) {
  constexpr int kValues = 16;
  Digest digest;
  for (const auto& [name, size] : tensors) {
    const TiledTensor& tensor = sources.at(name);
    std::byte values[kMaxBlockBytes] = {};
    static_assert(sizeof(values) >= sizeof(float) * kValues);
    tensor.read(size.outputs / 2, 0,
                size.format.codes != WeightFormat::Dense
                    ? block_rows(values, size.format.codes, 1, 1)
                    : dense_rows(values, StoredType(DType::Float32), 1, std::min(size.inputs, kValues)));
    digest.add(values);
  }
  return digest.value();
}

uint64_t digest_of(const Speculation& speculation) {
  Digest digest;
  digest.add(speculation.lookup, speculation.fixed_drafts);
  if (!speculation.drafter) return digest.value();
  const DraftSpec& spec = *speculation.drafter;
  DraftSpec::fields([&]<class Value>(const char*, Value DraftSpec::* field) {
    if constexpr (std::is_same_v<Value, ModelSpec>) {
      digest.add(spec_to_text(spec.*field));
    } else if constexpr (std::is_same_v<Value, std::vector<bool>>) {
      for (const bool flag : spec.*field) digest.add(flag);
    } else {
      digest.add(spec.*field);
    }
  });
  return digest.value();
}

uint64_t digest_of(const std::vector<AdapterSpec>& adapters) {
  Digest digest;
  for (const AdapterSpec& adapter : adapters) {
    digest.add(adapter.name, adapter.modules.size());
    for (const auto& [module, factors] : adapter.modules) digest.add(module, factors.rank, factors.scale);
  }
  return digest.value();
}

void require_same(ProcessGroup& process_group, const char* what, const std::string& mine, const char* advice) {
  const std::vector<std::string> all = process_group.all_gather(mine);
  const auto other = std::ranges::find_if(all, [&](const std::string& theirs) { return theirs != all.front(); });
  if (other != all.end())
    fail(ErrorKind::Config, "ranks 0 and ", other - all.begin(), " have different ", what, "; ", advice);
}

std::vector<RankPlan> ranks_on_this_host(const ModelSpec& spec, const Setup& setup,
                                         const std::vector<FreeMemory>& memories, const ProcessGroup& process_group) {
  if (!setup.on_gpu || (!setup.offload && spec.all<NgramSpec>().empty())) return {};
  std::vector<RankPlan> here;
  for (int rank = 0; const RankPlan& planned : plan_ranks(spec, setup, memories)) {
    if (process_group.host_of(rank++) == process_group.host()) here.push_back(planned);
  }
  return here;
}

std::vector<FreeMemory> gather_devices(const EngineOptions& options) {
  ProcessGroup& process_group = *options.devices.process_group;
  std::map<std::string, size_t> released = options.hand_over.value_or(HandOver{}).released;
  std::vector<FreeMemory> memories;
  process_group.agree([&] {
    for (const std::string& name : options.devices.names) {
      memories.emplace_back(free_memory_of(name)).released = std::exchange(released[name], 0);
    }
  });
  if (process_group.is_alone()) return memories;

  FreeMemory mine = memories.front();
  if (process_group.spans_hosts() && !options.devices.on_gpu()) mine.id += str_cat("@", process_group.host());
  memories.clear();
  for (const std::string& text :
       process_group.all_gather(str_cat(mine.name, " ", mine.id, " ", mine.free, " ", mine.released))) {
    FreeMemory& available = memories.emplace_back();
    std::istringstream(text) >> available.name >> available.id >> available.free >> available.released;
  }
  return memories;
}

}  // namespace

void require_same_model(const ModelSpec& spec, const SourceTensors& sources, const EngineOptions& options) {
  ProcessGroup& process_group = *options.devices.process_group;
  if (process_group.is_alone()) return;
  require_same(process_group, "quantisation", name_of(spec.narrowest_format()), "give all the same quantize");
  require_same(process_group, "model configs", str_cat(Digest().add(spec_to_text(spec)).value()),
               "load one model on all");
  require_same(process_group, "dtypes", name_of(options.devices.dtype), "give all the same one");
  require_same(process_group, "KV cache types", str_cat(static_cast<int>(options.cache_format)),
               "give all the same kv_cache_dtype");
  require_same(process_group, "kinds of device", str_cat(options.devices.on_gpu()),
               "put all on GPUs, or all on the CPU");
  require_same(process_group, "drafters", str_cat(digest_of(options.speculation)), "give all the same speculate");
  require_same(process_group, "adapters", str_cat(digest_of(spec.adapters)), "give all the same lora, in one order");
  const Digest settings = Digest().add(options.devices.stages, options.devices.reproducible, options.devices.offload,
                                       options.devices.memory.has_value(), options.prefix_cache, options.led,
                                       options.max_batched_tokens, options.min_tokens, options.hand_over.has_value());
  require_same(process_group, "options", str_cat(settings.value()), "make the same call on all");
  std::string weights;
  process_group.agree([&] {
    weights = options.hand_over ? options.hand_over->fingerprint
                                : str_cat(sample_weights(canonical_tensors(spec, options.speculation), sources));
  });
  require_same(process_group, "weights", weights, "load one checkpoint on all, or seed random weights alike");
}

void require_same_update(ProcessGroup& process_group, const CanonicalTensors& tensors, const SourceTensors& sources) {
  if (process_group.is_alone()) return;
  std::string weights;
  process_group.agree([&] { weights = str_cat(sample_weights(tensors, sources)); });
  require_same(process_group, "new weights", weights, "pass the same whole tensors on every rank");
}

std::optional<size_t> memory_limit(const EngineOptions& options, int index) {
  const DeviceOptions& devices = options.devices;
  if (!devices.memory) return std::nullopt;
  const size_t usable = usable_memory(*devices.memory, devices.on_gpu());
  return usable - std::min(usable, index == 0 ? options.neighbour.bytes : 0);
}

std::vector<FreeMemory> gather_free_memory(const EngineOptions& options, const std::vector<MemoryUse>& held) {
  const DeviceOptions& devices = options.devices;
  std::vector<FreeMemory> memories = gather_devices(options);
  const std::vector<size_t> coming = devices.process_group->all_gather_values<size_t>({options.neighbour.coming});
  for (size_t rank = 0; rank < coming.size(); ++rank) {
    for (FreeMemory& each : memories) each.free -= each.id == memories[rank].id ? std::min(each.free, coming[rank]) : 0;
  }
  std::vector<size_t> left;
  for (int index = 0; index < std::ssize(devices.names); ++index) {
    const size_t limit = memory_limit(options, index).value_or(SIZE_MAX);
    left.push_back(devices.memory && !held.empty() ? limit - std::min(limit, held[index].on_device()) : limit);
  }
  left = devices.process_group->all_gather_values(left);
  if (std::ranges::min(left) == SIZE_MAX) return memories;
  std::vector<FreeMemory> shares;
  for (int rank = 0; rank < std::ssize(memories); ++rank) {
    const size_t share = share_of(memories, rank);
    const char* note = left[rank] < share ? " under its cap (memory)" : "";
    shares.push_back({memories[rank].name + note, str_cat(rank), std::min(share, left[rank])});
  }
  return shares;
}

Setup setup_of(const EngineOptions& options, int length) {
  const DeviceOptions& devices = options.devices;
  return {.ranks = devices.ranks(),
          .dtype = devices.dtype,
          .on_gpu = devices.on_gpu(),
          .threads = devices.threads_per_rank(),
          .length = length,
          .cuts = devices.cuts(),
          .stages = devices.stages,
          .cache_format = options.cache_format,
          .speculation = options.speculation,
          .offload = devices.offload,
          .has_unified_memory = devices.has_unified_memory(),
          .kv_cache_bytes = options.kv_cache_bytes,
          .forced = options.forced_offload};
}

std::vector<FreeMemory> require_fit(const ModelSpec& spec, const EngineOptions& options) {
  std::vector<FreeMemory> memories = gather_free_memory(options);
  const Setup setup = setup_of(options, options.min_tokens);
  options.devices.process_group->agree([&] {
    if (const auto misfit = explain_misfit(spec, setup, memories)) fail(ErrorKind::OutOfMemory, *misfit);
    const std::vector<RankPlan> here = ranks_on_this_host(spec, setup, memories, *options.devices.process_group);
    if (const auto misfit = explain_host_misfit(here, options.hand_over.value_or(HandOver{}).released["cpu"]))
      fail(ErrorKind::OutOfMemory, *misfit);
  });
  return memories;
}

}  // namespace shardwise
