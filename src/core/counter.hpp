#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

namespace shardwise {

using Seconds = std::chrono::duration<double>;

inline constexpr int kFewSpins = 64;     // About 2 us: enough for a few threads that finish a kernel together.
inline constexpr int kManySpins = 2048;  // For the slowest of many, or for a GPU.

/// Keeps this thread's core until `done` holds, or it has looked so often.
template <class Done>
bool spin_until(Done done, int spins) {
  for (int spin = 0; spin < spins; ++spin) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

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
  bool wait_for(uint64_t target, Seconds timeout, int spins = kFewSpins);
  void wait(uint64_t target, int spins = kFewSpins);

 private:
  std::atomic<uint64_t> value_{0};
  std::atomic<uint32_t> sleepers_{0};
  std::atomic<uint32_t> wakeups_{0};  // The futex.
};

}  // namespace shardwise
