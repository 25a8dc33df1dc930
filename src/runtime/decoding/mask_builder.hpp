#pragma once

#include <optional>

#include "core/thread_pool.hpp"
#include "dist/process_group.hpp"
#include "runtime/planned_step.hpp"

namespace shardwise {

/// Builds a step's token masks, a sequence to a thread. Process 0 alone follows the grammars and sends the others its
/// masks. So those compile nothing, and no scheduler's decision depends on a grammar.
class MaskBuilder {
 public:
  /// Its threads start with the first masks.
  MaskBuilder(ProcessGroup& process_group, int threads) : process_group_(process_group), thread_count_(threads) {}

  /// Fills Batch::masks. Every earlier step of the sequences that have masks must be committed.
  void build(PlannedStep& step);

 private:
  void follow_grammars(PlannedStep& step);

  ProcessGroup& process_group_;
  int thread_count_;
  std::optional<ThreadPool> threads_;
};

}  // namespace shardwise
