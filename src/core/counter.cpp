#include "core/counter.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace shardwise {

void Counter::add(uint64_t amount) {
  value_ += amount;
  if (sleepers_ > 0) {
    ++wakeups_;
    syscall(SYS_futex, &wakeups_, FUTEX_WAKE, INT_MAX);
  }
}

bool Counter::wait_for(uint64_t target, Seconds timeout, int spins) {
  const auto reached = [&] { return value_ >= target; };
  if (spin_until(reached, spins) || yield_until(reached)) return true;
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

void Counter::wait(uint64_t target, int spins) {
  while (!wait_for(target, std::chrono::hours(24), spins)) {
  }
}

}  // namespace shardwise
