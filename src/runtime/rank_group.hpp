#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "core/thread_pool.hpp"
#include "load/source.hpp"
#include "model/transformer.hpp"
#include "runtime/devices.hpp"
#include "runtime/page_pool.hpp"

namespace shardwise {

struct EngineOptions {
  DeviceOptions devices;
  Cuts cuts = Cuts::Even;
  std::optional<size_t> kv_cache_bytes;  // For each rank; by default 90% of what is free after loading.
  int step_rows = 0;                     // The most tokens in a step; 0 lets the back end choose.
};

/// The ranks of one model, as threads that do everything together. The thread that builds the group is
/// rank 0, and only that thread may drive it.
class RankGroup {
 public:
  /// Loads the weights. `spec` must outlive the group.
  RankGroup(const ModelSpec& spec, const SourceTensors& sources, const EngineOptions& options,
            const std::atomic<bool>& cancelled);

  int size() const { return static_cast<int>(ranks_.size()); }
  const BackendTraits& traits(int rank) const { return ranks_[rank].device.backend->traits(); }
  std::string transport() const { return ranks_.front().device.collective->transport(); }

  /// Any thread may call this.
  std::vector<MemoryUse> memory() const;

  /// Pages of a KV cache that grows on these ranks.
  PagePool make_page_pool();

  bool has_room_for(const StepSize& size) const { return covering(size) == reserved_; }

  /// Grows the workspace to hold `size`. No step may be in flight. Failing leaves the group usable.
  void make_room_for(const StepSize& size);

  /// If either of these throws, the group is broken.
  void start_step(const Batch& batch);
  StepResult finish_step();

 private:
  struct Rank {
    RankDevice device;  // First, because it must outlive the buffers below.
    std::unique_ptr<Transformer> model;
    std::vector<Buffer> cache_slabs;  // They never move, so growing disturbs no step or graph.
    std::vector<std::byte*> pages;
  };

  void on_every_rank(FunctionRef<void(int index, Rank& rank)> job);
  void check_weights_fit(const std::vector<size_t>& bytes) const;
  int ranks_on(const std::string& device) const;
  bool grow_cache(int pages);
  StepSize covering(const StepSize& size) const;

  ShardPlan plan_;
  std::optional<size_t> kv_cache_bytes_;
  std::vector<Rank> ranks_;
  ThreadPool threads_;
  StepSize reserved_;
};

}  // namespace shardwise
