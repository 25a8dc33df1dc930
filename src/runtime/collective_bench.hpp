#pragma once

// Times the exchanges between ranks and checks what they deliver, with no model.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "backend/device.hpp"
#include "core/counter.hpp"
#include "core/thread_pool.hpp"
#include "dist/process_group.hpp"

namespace shardwise {

/// An operation of Collective, or StageLink::shift.
enum class Exchange : uint8_t { AllReduce, Gather, GatherLogits, Broadcast, Shift };

struct ExchangeResult {
  size_t bytes = 0;    // Of the float32 rows: one rank's, except for gather_logits, where they are whole.
  double seconds = 0;  // The median for one exchange, on the slowest rank.
  size_t checked = 0;  // Values, on all ranks.
  size_t wrong = 0;
};

/// All processes of the group make the same calls, and get the same results.
class CollectiveBench {
 public:
  /// `devices` are this process's ranks. Each pipeline stage has the ranks of `plan`.
  CollectiveBench(CollectivePlan plan, std::vector<RankDevice> devices, std::shared_ptr<ProcessGroup> process_group,
                  int hidden);
  ~CollectiveBench();
  CollectiveBench(const CollectiveBench&) = delete;
  CollectiveBench& operator=(const CollectiveBench&) = delete;

  /// How that exchange's data travels.
  TransportInfo transport(Exchange exchange) const;

  /// Checks an exchange of `rows` rows on data that changes each time, and then times it for about `budget`.
  ExchangeResult measure(Exchange exchange, int rows, Seconds budget);

 private:
  class Trial;
  struct Round;

  void require_available(Exchange exchange) const;
  void on_every_rank(FunctionRef<void(Trial&)> job);
  void reserve(const Round& round);

  /// The seconds of the slowest process.
  double run(const Round& round);

  CollectivePlan plan_;
  std::shared_ptr<ProcessGroup> process_group_;
  int hidden_;
  std::vector<Trial> trials_;
  ThreadPool threads_;
  uint64_t seed_ = 0;
};

}  // namespace shardwise
