#pragma once

// All that the rest of the engine knows of CUDA. A build without it links absent.cpp instead.

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/collective_plan.hpp"
#include "backend/device.hpp"
#include "dist/process_group.hpp"

namespace shardwise::cuda {

/// How many GPUs this process can use, and if none, why.
struct GpuCensus {
  int count = 0;
  std::string problem;
};

GpuCensus count_gpus();

struct GpuFacts {
  std::string name;
  size_t memory = 0;
  int capability = 0;         // 90 for sm_90.
  std::vector<DType> dtypes;  // That the engine can run on it.
  std::string problem;        // Why there are none.
};

GpuFacts describe_gpu(int ordinal);

/// What the GPU kernels were built with and for. Empty if there are none.
std::string describe_build();

FreeMemory free_memory_of_gpu(int ordinal);

/// Whether there is such a GPU, and it has no memory but the host's.
bool is_integrated(int ordinal);

/// Copies to the host without waiting for other work. Any thread may call it, and keeps its current GPU.
void read_from_gpu(int ordinal, const std::byte* from, std::span<std::byte> to);

/// What would carry data between two GPUs, as the driver reports it. Ranks test that when they load.
enum class LinkKind : uint8_t { SameCard, NvLink, PciePeer, HostMemory };
LinkKind link_between(int ordinal, int other);

struct GpuOptions {
  std::vector<int> ordinals;  // The GPU of each rank of this process.
  std::shared_ptr<ProcessGroup> process_group;
  int stages = 1;  // Each has the ranks of the plan. Rank r of stage s is the model's rank s * plan.ranks() + r.
  DType dtype = DType::Float32;
  bool reproducible = false;
  int threads_per_rank = 1;  // For loading.
  Seconds timeout{};
  std::vector<std::string> library_folders;
};

std::vector<RankDevice> open_devices(const CollectivePlan& plan, const GpuOptions& options);

/// Has one of their back ends keep at most `count` captured steps, of up to `rows`. All ranks must be given the same.
void limit_graphs(Backend& gpu, int rows, int count);

/// Bytes a second: of the GPU's own memory, and from the host's to it.
double measure_read_rate(int ordinal);
double measure_bus_rate(int ordinal);

}  // namespace shardwise::cuda
