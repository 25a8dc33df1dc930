#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/function_ref.hpp"
#include "core/process.hpp"
#include "runtime/rank_group.hpp"
#include "runtime/request.hpp"

namespace shardwise {

/// What a loaded model runs on.
struct Placement {
  std::vector<std::string> descriptions;  // One a rank.
  std::string transport;
};

/// A loaded model. A thread of its own loads it, runs its steps and frees it, so callers only submit
/// requests and wait, from any number of threads.
class Engine {
 public:
  /// Returns once the model is loaded. `poll` is called now and then meanwhile, and may throw to give up.
  Engine(ModelSpec spec, const SourceTensors& sources, const EngineOptions& options, FunctionRef<void()> poll);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  /// Queues all of the requests, or none if one is invalid.
  std::vector<std::shared_ptr<Request>> submit(std::vector<RequestSpec> specs);

  std::vector<MemoryUse> memory() const;
  Placement placement() const;

  /// Fails the requests that are still running and frees everything. Safe to call again.
  void close();

 private:
  class Driver;

  Driver& driver() const;

  std::unique_ptr<Driver> driver_;
  OwningProcess owner_;
};

}  // namespace shardwise
