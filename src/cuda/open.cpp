#include "cuda/open.hpp"

#include <algorithm>
#include <climits>

#include "core/checksum.hpp"
#include "core/errors.hpp"
#include "core/host.hpp"
#include "cuda/attention/launchers.hpp"
#include "cuda/backend.hpp"
#include "cuda/comm/connect.hpp"
#include "cuda/offload/streamer.hpp"

namespace shardwise::cuda {
namespace {

/// SHARDWISE_GPU_KERNELS makes a card choose its kernels as an older one would.
int newest_allowed() {
  const auto cap = environment("SHARDWISE_GPU_KERNELS");
  if (!cap) return INT_MAX;
  for (const int architecture : {60, 70, 80, 89, 90}) {
    if (*cap == str_cat("sm_", architecture)) return architecture;
  }
  fail(ErrorKind::Config, "SHARDWISE_GPU_KERNELS=", *cap, " is unknown; use sm_60, sm_70, sm_80, sm_89 or sm_90");
}

/// Makes a GPU current, or throws why it cannot run our kernels.
Gpu select_gpu(int ordinal) {
  const GpuCensus census = count_gpus();
  if (census.count == 0) fail(ErrorKind::Device, "no GPU can be used: ", census.problem, "; or use device=\"cpu\"");
  if (ordinal >= census.count) {
    fail(ErrorKind::Config, "there is no cuda:", ordinal, ", since this process sees ", census.count,
         " GPU(s); use fewer ranks, or let ranks share one with device=\"cuda:0\"");
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU");
  Gpu gpu{.ordinal = ordinal, .name = properties.name, .id = str_cat(Digest().add(properties.uuid.bytes).value())};
  cudaError_t status = cudaSetDevice(ordinal);
  if (status == cudaSuccess) status = loaded_architecture(gpu.architecture);
  if (status == cudaErrorMemoryAllocation || status == cudaErrorDevicesUnavailable)
    check(status, "start using the GPU");
  if (status != cudaSuccess) {
    cudaGetLastError();
    const int card = 10 * properties.major + properties.minor;
    fail(ErrorKind::Device, gpu.name, " (sm_", card, ") cannot run this build, made for ", SHARDWISE_CUDA_ARCHITECTURES,
         ": ", cudaGetErrorString(status), "; install again with CUDAARCHS=", card,
         card < kOldestOfCuda13 ? " and CUDACXX set to CUDA 12's nvcc" : "", ", or use device=\"cpu\"");
  }
  const bool is_ada = properties.major == 8 && properties.minor == 9;
  if (is_ada && gpu.architecture >= 80) gpu.architecture = 89;  // Its own kernels are in every build.
  gpu.architecture = std::min(gpu.architecture, newest_allowed());
  return gpu;
}

}  // namespace

GpuCensus count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return {count, ""};
  cudaGetLastError();
  if (status != cudaErrorInsufficientDriver) return {0, cudaGetErrorString(status)};
  return {0, str_cat("the NVIDIA driver is missing or older than CUDA ", CUDART_VERSION / 1000,
                     " needs (install or update it)")};
}

std::string describe_build() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  const auto release = [](int version) { return str_cat("CUDA ", version / 1000, ".", version % 1000 / 10); };
  return str_cat(release(CUDART_VERSION), " for architectures ", SHARDWISE_CUDA_ARCHITECTURES,
                 driver > 0 ? "; the driver supports " + release(driver) : "");
}

FreeMemory free_memory_of_gpu(int ordinal) {
  const Gpu gpu = select_gpu(ordinal);
  return {str_cat("cuda:", ordinal), gpu.id, free_memory()};
}

bool is_integrated(int ordinal) {
  int integrated = 0;
  if (cudaDeviceGetAttribute(&integrated, cudaDevAttrIntegrated, ordinal) != cudaSuccess) cudaGetLastError();
  return integrated != 0;
}

void read_from_gpu(int ordinal, const std::byte* from, std::span<std::byte> to) {
  int current = 0;
  check(cudaGetDevice(&current), "name the current GPU");
  check(cudaSetDevice(ordinal), "select the GPU");
  cudaError_t status = cudaMemcpyAsync(to.data(), from, to.size(), cudaMemcpyDeviceToHost, cudaStreamPerThread);
  if (status == cudaSuccess) status = cudaStreamSynchronize(cudaStreamPerThread);
  cudaSetDevice(current);
  check(status, "read a tensor on the GPU");
}

GpuFacts describe_gpu(int ordinal) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU");
  GpuFacts facts{properties.name, properties.totalGlobalMem, 10 * properties.major + properties.minor};
  try {
    select_gpu(ordinal);
    facts.dtypes = {DType::Float32, DType::Float16, DType::BFloat16};
  } catch (const Error& error) {
    facts.problem = error.what();
  }
  return facts;
}

// Of the links that give peer access, only NVLink has atomics. Ranks on one card may still be told to go through the
// host.
LinkKind link_between(int ordinal, int other) {
  if (environment("SHARDWISE_GPU_TRANSPORT") == "host") return LinkKind::HostMemory;
  if (ordinal == other) return LinkKind::SameCard;
  const auto has = [&](cudaDeviceP2PAttr attribute) {
    int value = 0;
    check(cudaDeviceGetP2PAttribute(&value, attribute, ordinal, other), "describe the link between two GPUs");
    return value != 0;
  };
  if (!has(cudaDevP2PAttrAccessSupported)) return LinkKind::HostMemory;
  return has(cudaDevP2PAttrNativeAtomicSupported) ? LinkKind::NvLink : LinkKind::PciePeer;
}

std::vector<RankDevice> open_devices(const CollectivePlan& plan, const GpuOptions& options) {
  const std::vector<int>& ordinals = options.ordinals;
  std::vector<RankDevice> devices(ordinals.size());
  constexpr int kMaxLoadingThreads = 64;  // Of a process, since each pins host memory.
  const int threads = std::min(options.threads_per_rank, ceil_div<int>(kMaxLoadingThreads, ordinals.size()));
  options.process_group->agree([&] {
    for (size_t index = 0; index < ordinals.size(); ++index) {
      const Gpu gpu = select_gpu(ordinals[index]);
      devices[index].backend =
          std::make_unique<CudaBackend>(gpu, options.dtype, threads, options.reproducible, options.library_folders);
    }
  });
  connect_gpus(plan, options, devices);
  return devices;
}

void limit_graphs(Backend& gpu, int rows, int count) { static_cast<CudaBackend&>(gpu).limit_graphs(rows, count); }

double measure_bus_rate(int ordinal) {
  select_gpu(ordinal);
  return measure_bus_rate();
}

double measure_read_rate(int ordinal) {
  constexpr size_t kBytes = size_t{4} << 30;  // Far more than L2, and long beside a launch.
  constexpr int kPasses = 200;  // The first are slower while the driver still clears memory that was just freed.
  Stream stream(select_gpu(ordinal).architecture);
  const size_t bytes = std::min(kBytes, free_memory() / 2) >> 20 << 20;
  MemoryLedger ledger;
  const Buffer buffer = device_memory(bytes, Use::Workspace, ledger);
  check(cudaMemsetAsync(buffer.data(), 0x3c, bytes, stream.handle()), "fill memory");

  const Event start = make_event(cudaEventDefault);
  const Event stop = make_event(cudaEventDefault);
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    check(cudaEventRecord(start.get(), stream.handle()), "time a kernel");
    read_memory(stream, buffer.data(), bytes);
    check(cudaEventRecord(stop.get(), stream.handle()), "time a kernel");
    stream.synchronize();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "time a kernel");
    best = std::max(best, static_cast<double>(bytes) / milliseconds * 1000);
  }
  return best;
}

}  // namespace shardwise::cuda
