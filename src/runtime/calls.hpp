#pragma once

#include <atomic>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <memory>
#include <span>
#include <vector>

#include "dist/process_group.hpp"
#include "runtime/rank_group.hpp"
#include "runtime/request.hpp"
#include "runtime/scheduler.hpp"

namespace shardwise {

/// Something that a caller wants of the engine: requests for the scheduler, or a task to run between steps.
struct Call {
  uint64_t digest = 0;  // The same in every process that makes the same call.
  std::vector<std::shared_ptr<Request>> requests;
  std::function<void(RankGroup&, Scheduler&)> task;

  /// Only a task that changes the model has this. It waits for all earlier requests to end, and holds up later calls.
  /// The task sets the flag as it starts, unless its caller has given up and set it first.
  std::shared_ptr<std::atomic<bool>> claimed;
  std::promise<void> task_done;

  void fail(const std::exception_ptr& error);
};

/// What one process would like to happen before the next step.
struct Proposal {
  std::vector<uint64_t> calls;      // Digests, oldest first.
  std::vector<uint64_t> cancelled;  // Rising request ids.
  bool follows = false;             // It has no caller of its own, and agrees to whatever rank 0 proposes.
};

/// What all of them do. It is the part of rank 0's proposal that every process agrees to, so their schedulers stay in
/// step.
struct Decision {
  std::vector<int> dissenters;  // For each of the oldest calls: a rank that made another call than rank 0, or 0.
  std::vector<uint64_t> cancelled;
};

Decision decide(ProcessGroup& process_group, Proposal mine);

/// Gives the requests of an agreed call rank 0's seeds, since every rank draws the noise of its own columns.
void share_seeds(ProcessGroup& process_group, const Call& call);

/// Turns rank 0's calls into a message for the ranks that follow it. They hold only requests.
class CallCodec {
 public:
  /// Only the first rank of a stage reads an image's features, so they travel only `to_later_stages`.
  std::string encode(std::span<const Call* const> calls, bool to_later_stages);
  std::deque<Call> decode(const std::string& message, const ModelSpec& model);

 private:
  std::shared_ptr<const TokenBytes> token_bytes_;  // The last that travelled.
  std::shared_ptr<Notifier> notifier_;  // Marks a request as streamed, so that every rank picks the same token budget.
};

}  // namespace shardwise
