#include "core/counter.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace shardwise {
namespace {

constexpr int kSpins = 64;  // About 2 us: enough for threads that finish a kernel together.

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
  if (yield_until(reached)) return true;
  const auto deadline = std::chrono::steady_clock::now() + timeout;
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
