#pragma once

#include <atomic>
#include <exception>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "backend/backend.hpp"
#include "core/counter.hpp"
#include "cuda/offload/launchers.hpp"

namespace shardwise::cuda {

/// Runs products of offloaded matrices on the CPU, in the order of a GPU's stream.
///
/// A kernel posts each job to a mailbox, and another waits for its results. A thread of this class watches the mailbox
/// while a step is in flight. So the rank's own thread waits for nothing, and a graph can hold the whole step.
class HostProducts {
 public:
  /// `cpu` must outlive it, and is its own from now on, but for packing between steps.
  HostProducts(Stream& stream, Backend& cpu, std::span<const OffloadedProduct> products, MemoryLedger& ledger);
  ~HostProducts();
  HostProducts(const HostProducts&) = delete;
  HostProducts& operator=(const HostProducts&) = delete;

  /// Whether a step is in flight, and the mailbox has room for so many rows of a product.
  bool can_take(const Linear& layer, int rows) const { return open_steps_ > 0 && rows <= most_rows(layer); }
  int most_rows(const Linear& layer) const;

  /// The CPU's time for a dense product, between steps.
  Seconds time(const Matrix& weight, int rows);

  /// Queues a job. Its results reach `out` with collect(), or else before the next job is posted.
  void post(const HostJob& job, Rows in, Rows out);
  void collect();

  void begin_step();

  /// Once its work has ended. Throws if a job has failed.
  void end_step();

  /// Waits for the job that the CPU may be at.
  void drain() const;

 private:
  void watch();
  void run(HostJob job);
  ExpertTiles join_tiles(int count) const;

  Stream& stream_;
  Backend& cpu_;
  size_t floats_ = 0;  // Room in each of the inputs, the results and what lies between two products.
  Buffer mailbox_;
  Buffer counter_;
  Buffer tiles_;
  Buffer bias_;
  Buffer inputs_;
  Buffer inner_;
  Buffer results_;
  HostChannel channel_;
  std::optional<Rows> awaited_;
  std::atomic<int> open_steps_{0};
  std::atomic<bool> is_stopping_{false};
  Counter calls_;  // Rises with each step, and at the end.
  std::atomic<bool> has_failed_{false};
  std::exception_ptr failure_;
  std::thread thread_;
};

}  // namespace shardwise::cuda
