#include "core/thread_pool.hpp"

#include <unistd.h>

#include <algorithm>
#include <system_error>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/errors.hpp"

namespace shardwise {

// A small pool often shares its cores with others, which a long spin would hold up.
ThreadPool::ThreadPool(int size)
    : spins_(size >= 8 ? kManySpins : kFewSpins),
      prefetched_bytes_(std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 256 << 10, 1 << 20)),
      cursors_(std::max(size, 1)),
      wanted_(cursors_.size()) {
  try {
    for (int member = 1; member < size; ++member) workers_.emplace_back([this, member] { work(member); });
  } catch (const std::system_error& error) {
    stop();
    fail(ErrorKind::Config, "could not start ", size, " threads (", error.what(), "); use fewer threads");
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() noexcept {
  job_ = nullptr;
  started_.add(1);
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(FunctionRef<void(int)> job) {
  job_ = &job;
  started_.add(1);
  run_member(0);
  finished_.wait(started_.value() * workers_.size(), spins_);
  job_ = nullptr;
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void ThreadPool::run_or_abort(FunctionRef<void(int)> job, FunctionRef<void()> abort) {
  std::atomic<bool> failed{false};
  run([&](int member) {
    try {
      job(member);
    } catch (...) {
      // Only the first failure is a cause. The others come from being woken.
      if (failed.exchange(true)) return;
      abort();
      throw;
    }
  });
}

void ThreadPool::for_each(int count, FunctionRef<void(int, int)> job) {
  if (count <= 1 || workers_.empty()) {
    for (int task = 0; task < count; ++task) job(task, 0);
    return;
  }
  alignas(64) std::atomic<int> next{size()};
  run([&](int member) {
    for (int task = member; task < count; task = next.fetch_add(1, std::memory_order_relaxed)) {
      job(task, member);
    }
  });
}

void ThreadPool::for_each_in_runs(int count, FunctionRef<void(int, int)> job, std::span<const std::byte> following) {
  constexpr int kVisitedRuns = 16;  // Each look at another member's cursor is a cache miss.
  if (count <= size() || workers_.empty()) return for_each(count, job);
  for (int member = 0; member < size(); ++member) {
    const Range tasks = even_part(count, size(), member);
    cursors_[member].next.store(tasks.begin, std::memory_order_relaxed);
    cursors_[member].end = tasks.end;
  }
  run([&](int member) {
    const auto finish = [&](Cursor& cursor) {
      for (int task = 0; (task = cursor.next.fetch_add(1, std::memory_order_relaxed)) < cursor.end;) job(task, member);
    };
    const auto neighbour = [&](int visit) -> Cursor& { return cursors_[(member + visit) % size()]; };
    finish(cursors_[member]);
    // All members read the same cursors at once, where writes would take turns.
    const int visits = std::min(kVisitedRuns, size());
    for (int visit = 1; visit < visits; ++visit) __builtin_prefetch(&neighbour(visit));
    for (int visit = 1; visit < visits; ++visit) {
      Cursor& cursor = neighbour(visit);
      if (cursor.next.load(std::memory_order_relaxed) < cursor.end) finish(cursor);
    }
    const size_t share = following.size() / size();
    if (share > 0) wanted_[member].bytes = following.subspan(share * member, std::min(share, prefetched_bytes_));
  });
}

// The bytes may have been freed since, which does a prefetch no harm.
void ThreadPool::prefetch_until(uint64_t round, std::span<const std::byte>& bytes) const {
  constexpr size_t kLineBytes = 64;
  constexpr size_t kTurnBytes = 32 * kLineBytes;
  for (; bytes.size() >= kTurnBytes && started_.value() < round; bytes = bytes.subspan(kTurnBytes)) {
    for (size_t line = 0; line < kTurnBytes; line += kLineBytes) __builtin_prefetch(bytes.data() + line, 0, 2);
  }
}

void ThreadPool::work(int member) {
  for (uint64_t round = 1;; ++round) {
    prefetch_until(round, wanted_[member].bytes);
    started_.wait(round, spins_);
    if (job_ == nullptr) return;
    run_member(member);
    finished_.add(1);
  }
}

void ThreadPool::run_member(int member) noexcept {
  try {
    (*job_)(member);
  } catch (...) {
    const std::scoped_lock lock(error_mutex_);
    if (!error_) error_ = std::current_exception();
  }
}

}  // namespace shardwise
