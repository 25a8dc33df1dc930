#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "runtime/calls.hpp"
#include "runtime/decoding/mask_builder.hpp"
#include "runtime/scheduler.hpp"

namespace shardwise {

/// The engine's thread, and the state that it shares with callers.
class EngineCore {
 public:
  EngineCore(ModelSpec spec, EngineOptions options) : spec_(std::move(spec)), options_(std::move(options)) {}
  ~EngineCore() { stop(); }
  EngineCore(const EngineCore&) = delete;
  EngineCore& operator=(const EngineCore&) = delete;

  /// Starts the thread and waits until it has loaded the model. Both callbacks run on the caller's thread. If
  /// anything throws, the thread has stopped.
  void load(const SourceTensors& sources, ReadingObserver observer, FunctionRef<void()> poll);
  void stop();

  const ModelSpec& spec() const { return spec_; }
  bool is_alone() const { return options_.devices.process_group->is_alone(); }

  /// Whether threads spin for a moment before they sleep. On the CPU that would take cores from the work.
  bool spins() const { return spins_; }

  void enqueue(Call call);

  /// Waits until rank 0 closes its model. Throws if anything else ends the thread.
  void follow(FunctionRef<void()> poll);

  /// As of the last step that was planned. Throws once the thread has ended.
  SchedulerStats stats();

  /// Calls `use` while the ranks are sure to exist, or throws why they are gone.
  void with_ranks(FunctionRef<void(const RankGroup&)> use);

 private:
  void run(const SourceTensors& sources);
  void tell_caller(const ReadingNotice& notice);
  void serve();
  void publish_stats();
  bool is_led() const { return options_.led && !is_alone(); }
  bool follows() const { return is_led() && options_.devices.process_group->rank() != 0; }
  void wait_for_calls();
  bool take_calls();
  void broadcast_calls(size_t count);
  bool must_wait(const Call& call) const;
  void carry_out(Call& call);
  bool make_room_for(const PlannedStep& step);
  void start_step(PlannedStep& step);
  void finish_oldest_step();
  void finish_all_steps();
  void end(const std::exception_ptr& for_running, const std::exception_ptr& for_later);

  const ModelSpec spec_;
  const EngineOptions options_;
  const bool spins_ = options_.devices.on_gpu();
  std::unique_ptr<RankGroup> ranks_;
  std::optional<Scheduler> scheduler_;
  std::deque<PlannedStep> in_flight_;
  std::optional<MaskBuilder> masks_;
  CallCodec codec_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> has_calls_{false};  // A hint, for spinning.

  std::mutex mutex_;  // For the fields below it, and for freeing the ranks.
  std::condition_variable wake_;
  const ReadingNotice* notice_ = nullptr;  // The thread waits until the caller has seen it.
  bool loaded_ = false;
  std::deque<Call> inbox_;
  SchedulerStats stats_;
  std::exception_ptr ended_;

  std::mutex join_mutex_;
  std::thread thread_;
};

}  // namespace shardwise
