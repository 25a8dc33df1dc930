#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "core/shared_block.hpp"
#include "core/thread_pool.hpp"
#include "dist/process_group.hpp"
#include "runtime/rank.hpp"

namespace shardwise {

/// Moves steps through the stages on this process's ranks, and gives every process their results.
///
/// It moves in ticks. In each, a stage runs the step that the stage before it ran in the last, and then all ranks shift
/// their residuals on. With one stage, a tick is a step. If start() or finish() throws, the pipeline is broken.
class Pipeline {
 public:
  /// `threads` has a member for each of `ranks`. All must outlive the pipeline.
  Pipeline(const ModelSpec& spec, const ShardPlan& plan, std::deque<Rank>& ranks, ThreadPool& threads,
           ProcessGroup& process_group);

  /// Makes room for the results of steps up to `size`. No step may be in flight.
  void reserve(const StepSize& size);

  /// Runs a tick in which the step enters the first stage. `hidden` is as Transformer::forward takes it. Both must stay
  /// in place until the step is finished.
  void start(const Batch& batch, std::span<float> hidden);

  /// Lets the newest step sample, if it started before its masks were filled in. That takes a single stage, and must
  /// come before the next step starts.
  void resume();

  /// Whether the last stage has as many steps as its back end can hold, so that finish() must come before start().
  bool is_full() const;

  /// Waits for the oldest step, after as many ticks as it needs to reach the last stage.
  StepResult finish();

 private:
  struct Job {
    const Batch* batch = nullptr;
    std::span<float> hidden;
    int next_stage = 0;
  };

  /// Steps so far, on one rank.
  struct Counts {
    int64_t started = 0;
    int64_t finished = 0;
  };

  void tick();
  void tick_rank(int index);
  int rows_at(int stage) const;
  StepResult finish_oldest_locally();
  void abort() const noexcept;
  StepResult share_result(StepResult result, const Batch& batch);
  void share_hidden(const Job& job);

  /// The rank that has the results.
  int root() const { return plan_.ranks() - plan_.stage_ranks(); }
  int steps_in_flight() const { return ranks_.front().backend().traits().steps_in_flight; }

  const ModelSpec& spec_;
  const ShardPlan& plan_;
  std::deque<Rank>& ranks_;
  ThreadPool& threads_;
  ProcessGroup& process_group_;
  std::deque<Job> jobs_;             // Oldest first.
  std::vector<const Job*> running_;  // By stage, in this tick. Null where there is none.
  std::vector<Counts> counts_;
  int64_t finished_ = 0;
  std::string shared_words_;  // The root's results, as the other processes get them.
  SharedBlock shared_logits_;
  std::vector<float> relayed_logits_;
};

}  // namespace shardwise
