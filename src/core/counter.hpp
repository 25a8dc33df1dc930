#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace shardwise {

using Seconds = std::chrono::duration<double>;

/// Offers this thread's core to others until `done` holds, for 2 ms at most. That outlasts the gap between two steps,
/// and spares the time that it takes to wake a thread.
template <class Done>
bool yield_until(Done done) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(2);
  while (!done()) {
    if (std::chrono::steady_clock::now() >= end) return false;
    std::this_thread::yield();
  }
  return true;
}

/// A number that only rises, and that threads can wait for. It also works in zeroed memory that processes share.
///
/// A waiter spins for a moment, then offers its core to other threads, then sleeps. Waits inside a step
/// are therefore fast, more threads than cores still make progress, and an idle model uses no CPU.
class alignas(64) Counter {
 public:
  void add(uint64_t amount);
  uint64_t value() const { return value_.load(); }

  /// Returns false if the value is still below `target` after `timeout`.
  bool wait_for(uint64_t target, Seconds timeout);
  void wait(uint64_t target);

 private:
  std::atomic<uint64_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
  std::atomic<uint32_t> wakeups_{0};  // The futex.
};

}  // namespace shardwise
