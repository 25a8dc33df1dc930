#include "cuda/comm/watchdog.hpp"

#include <condition_variable>
#include <mutex>
#include <utility>

namespace shardwise::cuda {

Watchdog::Watchdog(std::vector<CudaBackend*> backends, std::shared_ptr<ProcessGroup> process_group, Seconds timeout)
    : backends_(std::move(backends)),
      process_group_(std::move(process_group)),
      timeout_(timeout),
      patience_(timeout),
      abort_flag_(pinned_memory(sizeof(AbortFlag))),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

WaitLimits Watchdog::limits(int rank) const {
  return {.rank = rank, .abort_flag = &flag(), .timeout_ns = static_cast<uint64_t>(patience_.count() * 1e9)};
}

void Watchdog::abort_waits() const {
  int32_t quiet = AbortFlag::None;
  std::atomic_ref(flag().cause).compare_exchange_strong(quiet, AbortFlag::Aborted);
}

void Watchdog::check() const {
  const int32_t cause = std::atomic_ref(flag().cause).load();
  if (cause == AbortFlag::None) return;
  if (const int rank = failed_rank_; rank >= 0) cuda::check(failure_, str_cat("run the step of rank ", rank).c_str());
  if (cause == AbortFlag::TimedOut) fail(ErrorKind::Timeout, timeout_message(flag().waiter, flag().missing, timeout_));
  process_group_->check();
  fail(ErrorKind::State, kAnotherRankFailed);
}

bool Watchdog::take_timeout() const {
  int32_t expected = AbortFlag::TimedOut;
  return std::atomic_ref(flag().cause).compare_exchange_strong(expected, AbortFlag::None);
}

bool Watchdog::wait_unless_failed(const Stream& stream) const {
  auto healthy = std::chrono::steady_clock::now();
  while (cudaStreamQuery(stream.handle()) == cudaErrorNotReady) {
    const auto now = std::chrono::steady_clock::now();
    if (failed_rank_ < 0) healthy = now;
    if (now - healthy > std::chrono::seconds(1)) return false;
    std::this_thread::yield();
  }
  return true;
}

void Watchdog::wait_for(const Stream& stream) const {
  if (!wait_unless_failed(stream)) check();
}

void Watchdog::drain() const {
  for (CudaBackend* backend : backends_) wait_unless_failed(backend->stream());
}

void Watchdog::stop() {
  thread_ = {};
  backends_.clear();
}

void Watchdog::watch(const std::stop_token& stop) {
  constexpr std::chrono::milliseconds kBetweenLooks{100};
  allow_calls_during_captures(backends_.front()->ordinal());
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any sleeper;
  while (!sleeper.wait_for(lock, stop, kBetweenLooks, [&] { return stop.stop_requested(); })) {
    // A process finds its own fault when it waits for its step.
    for (int rank = 0; watches_threads() && failed_rank_ < 0 && rank < std::ssize(backends_); ++rank) {
      failure_ = backends_[rank]->stream().fault();
      if (failure_ != cudaSuccess) failed_rank_ = rank;
    }
    if (failed_rank_ >= 0 || process_group_->is_broken()) abort_waits();
  }
}

}  // namespace shardwise::cuda
