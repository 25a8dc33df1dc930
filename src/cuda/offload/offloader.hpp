#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cuda/gemm/dispatch.hpp"
#include "cuda/offload/host_products.hpp"
#include "cuda/offload/streamer.hpp"

namespace shardwise::cuda {

/// A GPU's weights in host memory. They lie there once, in the CPU's layout. Each of their products goes to the CPU if
/// it has few rows, and otherwise its weights stream to the GPU. With `reproducible` they always do.
class Offloader {
 public:
  Offloader(Stream& stream, GemmDispatch& gemm, MemoryLedger& ledger, std::unique_ptr<Backend> cpu)
      : stream_(stream), gemm_(gemm), ledger_(ledger), cpu_(std::move(cpu)) {}

  /// The GPU can read it after pin().
  Buffer allocate(size_t bytes);
  void pin();

  /// For packing and unpacking. It waits until nothing reads the weights.
  Backend& idle_cpu();

  /// As Backend::plan_offloading. Returns what it has found, in words, or nothing if it had planned before.
  std::string plan(const std::vector<OffloadedProduct>& products);

  CostRates cost_rates(CostRates of_gpu, DType dtype) const;
  void reserve(const StepSize& size, const ScratchShape& shape);
  void begin_step();
  void end_step();

  /// As Backend::linear, or with an `order` as linear_partials.
  void multiply(Rows in, const Linear& layer, const SumOrder* order, Partials out);

  bool suits_cpu(const Linear& layer, int rows) const;

  /// As Backend::run_on_host, for products that suit the CPU.
  void run_on_host(const MlpProducts& job, FunctionRef<void()> meanwhile);

 private:
  struct Allocation {
    Buffer memory;
    size_t bytes = 0;
    bool is_pinned = false;
  };

  int measure_cpu_rows(WeightFormat format, double bus_rate);

  Stream& stream_;
  GemmDispatch& gemm_;
  MemoryLedger& ledger_;
  std::unique_ptr<Backend> cpu_;
  std::vector<std::weak_ptr<Allocation>> unpinned_;
  std::vector<OffloadedProduct> products_;
  std::map<WeightFormat, int> cpu_rows_;  // The most for each weight that is read.
  std::optional<Streamer> streamer_;
  std::optional<HostProducts> host_;
};

}  // namespace shardwise::cuda
