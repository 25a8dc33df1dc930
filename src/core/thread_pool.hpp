#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "core/counter.hpp"
#include "core/function_ref.hpp"

namespace shardwise {

/// A fixed set of threads. The caller is member 0, so a pool of one starts no thread.
/// Only one thread may drive a pool at a time.
class ThreadPool {
 public:
  explicit ThreadPool(int size);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  /// Calls `job(member)` once on every member and waits for all. Rethrows the first exception.
  void run(FunctionRef<void(int member)> job);

  /// The same, for members that wait for each other. The first to fail calls `abort`, which must wake the others.
  void run_or_abort(FunctionRef<void(int member)> job, FunctionRef<void()> abort);

  /// Hands the tasks [0, count) to whichever member is free, so that a slow core delays nobody.
  void for_each(int count, FunctionRef<void(int task, int member)> job);

  /// The same, but each member has a run of neighbouring tasks, and helps others only once that is done.
  ///
  /// `following` is what the next such call will read, in even shares. Until there is more work, members prefetch the
  /// start of theirs, which keeps memory busy while they wait for the slowest.
  void for_each_in_runs(int count, FunctionRef<void(int task, int member)> job,
                        std::span<const std::byte> following = {});

 private:
  struct alignas(64) Cursor {
    std::atomic<int> next;
    int end;
  };

  struct alignas(64) Wanted {
    std::span<const std::byte> bytes;
  };

  void work(int member);
  void prefetch_until(uint64_t round, std::span<const std::byte>& bytes) const;
  void run_member(int member) noexcept;
  void stop() noexcept;

  int spins_;
  size_t prefetched_bytes_;  // They must stay in the second-level cache.
  Counter started_;
  Counter finished_;
  const FunctionRef<void(int)>* job_ = nullptr;  // Null tells the workers to leave.
  std::mutex error_mutex_;
  std::exception_ptr error_;
  std::vector<Cursor> cursors_;
  std::vector<Wanted> wanted_;  // Each member touches only its own.
  std::vector<std::thread> workers_;
};

}  // namespace shardwise
