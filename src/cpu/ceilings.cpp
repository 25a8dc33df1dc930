#include "cpu/ceilings.hpp"

#include <algorithm>
#include <cstring>

#include "core/host.hpp"
#include "core/thread_pool.hpp"
#include "cpu/kernels.hpp"
#include "cpu/memory.hpp"

namespace shardwise::cpu {
namespace {

constexpr size_t kTaskBytes = 4 << 20;
constexpr size_t kReadBytes = size_t{2} << 30;  // Far more than any cache.

/// The seconds of the quickest of several passes.
double best_time(ThreadPool& pool, int tasks, FunctionRef<void(int, int)> job) {
  constexpr int kPasses = 7;
  Seconds best = Seconds::max();
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(tasks, job);
    best = std::min<Seconds>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

}  // namespace

ReadGauge::ReadGauge(int threads)
    : threads_(threads),
      tasks_(static_cast<int>(std::min(kReadBytes, Host().free_bytes() / 2) / kTaskBytes)),
      buffer_(map_memory(tasks_ * kTaskBytes, Use::Workspace, ledger_)) {
  ThreadPool pool(threads);
  pool.for_each(tasks_, [&](int task, int) { std::memset(buffer_.data() + task * kTaskBytes, 0x3c, kTaskBytes); });
}

double ReadGauge::measure() const {
  const Kernels& kernels = choose_kernels();
  ThreadPool pool(threads_);
  return static_cast<double>(tasks_ * kTaskBytes) /
         best_time(pool, tasks_, [&](int task, int) { kernels.read(buffer_.data() + task * kTaskBytes, kTaskBytes); });
}

double measure_arithmetic_rate(int threads) {
  constexpr int kTaskMultiplyAdds = 3 << 23;
  const Kernels& kernels = choose_kernels();
  const int tasks = 64 * threads;
  ThreadPool pool(threads);
  return 2.0 * kTaskMultiplyAdds * tasks /
         best_time(pool, tasks, [&](int, int) { kernels.multiply_add(kTaskMultiplyAdds, 0.5F); });
}

}  // namespace shardwise::cpu
