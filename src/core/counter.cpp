#include "core/counter.hpp"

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
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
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
  std::unique_lock lock(mutex_);
  ++sleepers_;
  const bool result = changed_.wait_for(lock, timeout, reached);
  --sleepers_;
  return result;
}

void Counter::wait(uint64_t target) {
  while (!wait_for(target, std::chrono::hours(24))) {
  }
}

}  // namespace shardwise
