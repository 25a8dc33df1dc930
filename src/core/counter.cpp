#include "core/counter.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <thread>

namespace shardwise {
namespace {

constexpr int kSpins = 64;                          // About 2 us: enough for threads that finish a kernel together.
constexpr std::chrono::milliseconds kYieldTime{2};  // Outlasts the gap between two steps.

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

void Counter::add(uint64_t amount) {
  value_ += amount;
  if (sleepers_ > 0) {
    ++wakeups_;
    syscall(SYS_futex, &wakeups_, FUTEX_WAKE, INT_MAX);
  }
}

bool Counter::wait_for(uint64_t target, Seconds timeout) {
  const auto reached = [&] { return value_ >= target; };
  for (int spin = 0; spin < kSpins; ++spin) {
    if (reached()) return true;
    relax();
  }
  const auto sleep_from = std::chrono::steady_clock::now() + kYieldTime;
  while (std::chrono::steady_clock::now() < sleep_from) {
    if (reached()) return true;
    std::this_thread::yield();
  }
  const auto deadline = sleep_from + timeout;
  ++sleepers_;
  for (uint32_t seen = wakeups_; !reached(); seen = wakeups_) {
    const auto left = std::chrono::ceil<std::chrono::nanoseconds>(deadline - std::chrono::steady_clock::now()).count();
    if (left <= 0) break;
    const timespec span{.tv_sec = left / std::nano::den, .tv_nsec = left % std::nano::den};
    syscall(SYS_futex, &wakeups_, FUTEX_WAIT, seen, &span);
  }
  --sleepers_;
  return reached();
}

void Counter::wait(uint64_t target) {
  while (!wait_for(target, std::chrono::hours(24))) {
  }
}

}  // namespace shardwise
