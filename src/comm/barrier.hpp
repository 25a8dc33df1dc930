#pragma once

#include <atomic>
#include <memory>

#include "core/counter.hpp"

namespace shardwise {

/// Where the threads that run ranks meet.
class Barrier {
 public:
  Barrier(int ranks, Seconds timeout);

  /// Returns once every rank has arrived. Throws on a timeout, naming a missing rank, or after abort().
  void arrive_and_wait(int rank);
  void abort() noexcept;

  Seconds timeout() const { return timeout_; }

 private:
  struct alignas(64) Arrivals {
    std::atomic<uint64_t> count{0};
  };

  Counter total_;
  int ranks_;
  Seconds timeout_;
  std::unique_ptr<Arrivals[]> arrivals_;
  std::atomic<bool> aborted_{false};
};

/// Throws the error for `rank` having waited in vain for `missing`.
[[noreturn]] void fail_timeout(int rank, int missing, Seconds timeout);

}  // namespace shardwise
