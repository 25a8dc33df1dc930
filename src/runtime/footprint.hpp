#pragma once

// The memory that a model will take, worked out from its spec with the code that later allocates it.

#include <optional>
#include <string>
#include <vector>

#include "backend/device.hpp"
#include "core/buffer.hpp"
#include "core/dtype.hpp"
#include "model/declarations.hpp"
#include "model/draft_spec.hpp"
#include "model/shard_plan.hpp"

namespace shardwise {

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
};

/// What a rank asks of its collective and of its stage link, for steps up to `size`.
CollectiveSize collective_size(const Shard& shard, const Requirements& needed, const StepSize& size, bool reproducible);
size_t stage_message_bytes(const Shard& shard, const Requirements& needed, const StepSize& size);

std::vector<MemoryUse> estimate_memory(const ModelSpec& spec, const Setup& setup);

/// The most tokens of a step, if a rank has `free` bytes beside its weights.
int choose_step_tokens(const ModelSpec& spec, const ShardPlan& plan, int rank, const Requirements& needed, Setup setup,
                       size_t free);

/// What estimate_memory gives for the steps that ranks would choose in `memories`.
std::vector<MemoryUse> estimate_memory_in(const ModelSpec& spec, Setup setup, const std::vector<FreeMemory>& memories);

/// Nothing if the model fits `memories`, of which there is one a rank. Otherwise what is short, and what would fit.
std::optional<std::string> explain_misfit(const ModelSpec& spec, const Setup& setup,
                                          const std::vector<FreeMemory>& memories);

/// The same for the `bytes` of tables that GPU ranks keep in the memory of this host.
std::optional<std::string> explain_host_misfit(size_t bytes);

}  // namespace shardwise
