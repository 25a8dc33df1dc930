#include "cpu/read_rate.hpp"

#include <algorithm>
#include <cstring>

#include "core/host.hpp"
#include "core/thread_pool.hpp"
#include "cpu/kernels.hpp"
#include "cpu/memory.hpp"

namespace shardwise::cpu {

double measure_read_rate(int threads) {
  constexpr size_t kTaskBytes = 4 << 20;
  constexpr size_t kBytes = size_t{2} << 30;  // Far more than any cache.
  constexpr int kPasses = 7;
  const auto tasks = static_cast<int>(std::min(kBytes, Host().free_bytes() / 2) / kTaskBytes);
  const Kernels& kernels = choose_kernels();
  MemoryLedger ledger;
  const Buffer buffer = map_memory(tasks * kTaskBytes, Use::Workspace, ledger);
  ThreadPool pool(threads);
  pool.for_each(tasks, [&](int task, int) { std::memset(buffer.data() + task * kTaskBytes, 0x3c, kTaskBytes); });

  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(tasks, [&](int task, int) { kernels.read(buffer.data() + task * kTaskBytes, kTaskBytes); });
    const Seconds time = std::chrono::steady_clock::now() - start;
    best = std::max(best, static_cast<double>(tasks * kTaskBytes) / time.count());
  }
  return best;
}

}  // namespace shardwise::cpu
