#include "core/errors.hpp"
#include "cuda/open.hpp"

namespace shardwise::cuda {
namespace {

constexpr const char* kProblem = "this shardwise was built without CUDA (install it again with nvcc on the PATH)";

[[noreturn]] void refuse() { fail(ErrorKind::Device, "no GPU can be used: ", kProblem, "; or use device=\"cpu\""); }

}  // namespace

GpuCensus count_gpus() { return {0, kProblem}; }

std::vector<RankDevice> open_devices(const CollectivePlan&, const GpuOptions&) { refuse(); }

std::string describe_build() { return ""; }

FreeMemory free_memory_of_gpu(int) { refuse(); }

bool is_integrated(int) { return false; }

void read_from_gpu(int, const std::byte*, std::span<std::byte>) { refuse(); }

GpuFacts describe_gpu(int) { refuse(); }

LinkKind link_between(int, int) { refuse(); }

void limit_graphs(Backend&, int, int) { refuse(); }

double measure_read_rate(int) { refuse(); }

double measure_bus_rate(int) { refuse(); }

}  // namespace shardwise::cuda
