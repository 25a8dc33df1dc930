#pragma once

#include <atomic>
#include <deque>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "cache/cache_manager.hpp"
#include "core/thread_pool.hpp"
#include "load/canonical.hpp"
#include "load/sharded_folder.hpp"
#include "runtime/decoding/speculator.hpp"
#include "runtime/options.hpp"
#include "runtime/pipeline.hpp"
#include "runtime/rank.hpp"

namespace shardwise {

/// This process's ranks of one model, as threads that do everything together. The thread that builds the group is
/// the first of them, and only that thread may drive it. In a process group, every process makes the same calls.
class RankGroup {
 public:
  /// Loads the weights, after every check that can be made beforehand. `spec` must outlive the group.
  RankGroup(const ModelSpec& spec, const SourceTensors& sources, EngineOptions options, ReadingObserver observer,
            const std::atomic<bool>& cancelled);

  int size() const { return static_cast<int>(ranks_.size()); }
  const BackendTraits& traits(int index) const { return ranks_[index].backend().traits(); }
  TransportInfo transport() const { return ranks_.front().transport(); }
  CacheFormat cache_format() const { return options_.cache_format; }
  int stages() const { return plan_.stages(); }
  ProcessGroup& process_group() const { return *options_.devices.process_group; }

  /// Whether any rank of the model has offloaded matrices.
  bool offloads() const { return host_share_ > 0; }

  /// Whether their transfer outlasts the arithmetic of a thousand rows or so.
  bool waits_for_bus() const { return host_share_ > 0.1; }

  /// Any thread may call these.
  std::vector<MemoryUse> memory() const;
  std::vector<PlacedWeights> placed_weights(int index) const {
    return summarize_placement(ranks_[index].requirements());
  }

  /// A KV cache that grows on all ranks.
  CacheManager make_cache();

  /// Nothing without speculation. It is the same in every process.
  std::optional<Speculator> make_speculator() const;

  bool has_room_for(const StepSize& size) const { return covering(reserved_, size) == reserved_; }

  /// Runs the steps.
  Pipeline& pipeline() { return pipeline_; }

  // For the rest no step may be in flight, and failing leaves the group usable.

  /// Grows the workspace to hold `size`.
  void make_room_for(const StepSize& size);

  /// Rows of the token table, as [ids, embedding width].
  std::vector<float> look_up(std::span<const int32_t> ids);

  void save(const SaveRequest& request);

  /// Throws if the model is asleep, or lacks some of its weights.
  void require_weights() const;

  /// As those of Engine. The callbacks run once nothing can be refused any more.
  void update(const SourceTensors& sources, FunctionRef<void()> before_writing);
  void sleep(bool keeps_weights, FunctionRef<void()> before_freeing);
  void wake();

 private:
  /// Two values of a trait that differ between ranks, in any process.
  std::optional<std::pair<std::string, std::string>> find_unlike(std::string BackendTraits::* trait) const;
  void require_same_arithmetic() const;
  void place_weights(const std::vector<FreeMemory>& memories);
  void on_every_rank(FunctionRef<void(Rank& rank)> job);
  void load(const SourceTensors& sources, Arithmetic arithmetic, ReadingObserver observer,
            const std::atomic<bool>& cancelled);
  void read_token(Rank& rank, int id, Rows out) const;
  bool grow_cache(int pages);
  void wake_without(RankWeights::Choice overwritten);

  /// Those that an update may replace, which a drafter's are not.
  const CanonicalTensors& own_tensors();

  const ModelSpec& spec_;
  const EngineOptions options_;
  const ShardPlan plan_;
  std::deque<Rank> ranks_;
  ThreadPool threads_;
  StepSize reserved_;
  double host_share_ = 0;  // Of the bytes that a lone row's step reads, on the rank where it is largest.
  bool is_asleep_ = false;
  CanonicalTensors own_tensors_;
  std::set<std::string> missing_;  // Of those, the ones that were dropped or are half written.
  Pipeline pipeline_{spec_, plan_, ranks_, threads_, process_group()};
};

}  // namespace shardwise
