#pragma once

// The memory that a model will take, worked out from its spec with the code that later allocates it.

#include <optional>
#include <vector>

#include "backend/device.hpp"
#include "core/buffer.hpp"
#include "core/dtype.hpp"
#include "model/declarations.hpp"
#include "model/draft_spec.hpp"
#include "model/shard_plan.hpp"
#include "model/weight_placement.hpp"

namespace shardwise {

/// For tests, whose models fit any card.
struct ForcedOffload {
  size_t weight_bytes = 0;  // That stay.
  size_t band_bytes = 0;
};

struct Setup {
  int ranks = 1;  // Of all stages together.
  DType dtype = DType::Float32;
  bool on_gpu = false;
  int threads = 1;  // Of each rank.
  int batch = 1;    // Sequences that run at once.
  int length = 1;   // Tokens of each, prompt and completion together.
  Cuts cuts = Cuts::Even;
  int stages = 1;
  CacheFormat cache_format = CacheFormat::Dense;
  Speculation speculation;
  int step_tokens = 0;  // Or else the fewest that the back end takes.
  bool offload = false;
  bool has_unified_memory = false;       // Then offloading would gain no room.
  std::optional<size_t> kv_cache_bytes;  // That a rank which offloads keeps room for.
  std::optional<ForcedOffload> forced;

  bool may_offload() const { return offload && on_gpu && !has_unified_memory; }
};

BackendTraits traits_of(const Setup& setup);
ShardPlan plan_of(const ModelSpec& spec, const Setup& setup);
Requirements requirements_of(const ModelSpec& spec, const ShardPlan& plan, int rank, const Setup& setup);

/// What a rank asks of its collective and of its stage link, for steps up to `size`.
CollectiveSize collective_size(const Shard& shard, const Requirements& needed, const StepSize& size, bool reproducible);
size_t stage_message_bytes(const Shard& shard, const Requirements& needed, const StepSize& size);

/// With all weights on their devices.
std::vector<MemoryUse> estimate_memory(const ModelSpec& spec, const Setup& setup);
MemoryUse estimate_rank(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed,
                        const Setup& setup);

/// The most tokens of a step, if a rank has `free` bytes beside its weights.
int choose_step_tokens(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed, Setup setup,
                       size_t free);

/// What a rank has of a device that others may share, once the caller has released what it will.
size_t share_of(const std::vector<FreeMemory>& memories, int rank);

/// What a cap on a rank's memory leaves for its allocations.
size_t usable_memory(size_t cap, bool on_gpu);

struct RankPlan {
  MemoryUse use;
  std::vector<PlacedWeights> weights;
  int step_tokens = 0;
  size_t host_workspace = 0;
  std::optional<size_t> cache_room;  // What the KV cache may grow to, if weights have left the card.
};

/// What estimate_memory gives for the placement and the steps that ranks would choose in `memories`.
std::vector<RankPlan> plan_ranks(const ModelSpec& spec, Setup setup, const std::vector<FreeMemory>& memories);

}  // namespace shardwise
