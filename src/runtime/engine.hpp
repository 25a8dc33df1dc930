#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/transport_info.hpp"
#include "core/function_ref.hpp"
#include "core/process.hpp"
#include "runtime/rank_group.hpp"
#include "runtime/request.hpp"
#include "runtime/scheduler.hpp"

namespace shardwise {

class EngineCore;

/// What a loaded model runs on.
struct Placement {
  int ranks = 1;  // Of the whole model.
  int stages = 1;
  std::vector<std::string> descriptions;            // One for each rank of this process.
  std::vector<std::vector<PlacedWeights>> weights;  // Likewise.
  TransportInfo transport;
  CacheFormat cache_format = CacheFormat::Dense;
};

/// A loaded model. A thread of its own loads it, runs its steps and frees it, so callers only submit
/// requests and wait, from any number of threads.
///
/// In a process group, all processes make the same calls in the same order, except memory(), placement(), stats() and
/// close(). A call that differs fails on all of them, and the model stays usable.
class Engine {
 public:
  /// Called now and then during a wait. It may throw to give up waiting.
  using Poll = FunctionRef<void()>;

  /// Returns once the model is loaded. `observer` runs on this thread too, and the loading waits for it.
  Engine(ModelSpec spec, const SourceTensors& sources, const EngineOptions& options, ReadingObserver observer,
         Poll poll);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  const ModelSpec& spec() const;

  /// Queues all of the requests, or none if one is invalid.
  std::vector<std::shared_ptr<Request>> submit(std::vector<RequestSpec> specs);

  /// For the other ranks of a process group that rank 0 leads: returns once that has closed its model.
  void follow(Poll poll);

  /// Rows of the token table, as [ids, embedding width].
  std::vector<float> look_up(std::vector<int32_t> ids, Poll poll);

  /// Writes a pre-sharded folder.
  void save(SaveRequest request, Poll poll);

  // The next three wait for the requests that were submitted before them, and later ones wait for them. If `poll`
  // throws, the call has either done nothing or is complete.

  /// Replaces some or all of the model's canonical tensors, clears the prefix cache, and wakes the model if it sleeps.
  /// Nothing changes if the tensors are refused. If writing fails, requests fail until they have been replaced.
  void update_weights(const SourceTensors& sources, Poll poll);

  /// Frees the KV cache, the workspace and the device's weights. Those that are not kept must come in updates. A
  /// drafter's are always kept. Requests then fail.
  void sleep(bool keeps_weights, Poll poll);

  /// If it throws, the model sleeps on.
  void wake(Poll poll);

  /// Every process's message on a topic, by rank. A message holds at most ProcessGroup::kMaxMessage bytes.
  std::vector<std::string> exchange(const std::string& topic, std::string message, Poll poll);

  std::vector<MemoryUse> memory() const;
  Placement placement() const;

  /// Throws once the engine has failed or is closed.
  SchedulerStats stats() const;

  /// Fails the requests that are still running and frees everything. Safe to call again.
  void close();

 private:
  EngineCore& core() const;

  /// `task` must own what it uses, since it still runs if the caller gives up.
  template <class Result>
  Result run_task(const Digest& digest, std::function<Result(RankGroup&)> task, Poll poll);

  /// `change` is not used once this has returned or thrown.
  void change_model(const Digest& digest, FunctionRef<void(RankGroup&, Scheduler&)> change, Poll poll);

  std::unique_ptr<EngineCore> core_;
  OwningProcess owner_;
};

}  // namespace shardwise
