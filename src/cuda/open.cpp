#include "cuda/open.hpp"

#include <algorithm>

#include "comm/gpu_collective.hpp"
#include "core/errors.hpp"
#include "cuda/backend.hpp"

namespace shardwise::cuda {
namespace {

/// Makes a GPU current, or throws why it cannot run our kernels.
Gpu select_gpu(int ordinal) {
  const GpuCensus census = cuda::count_gpus();
  if (census.count == 0) fail(ErrorKind::Device, "no GPU can be used: ", census.problem, "; or use device=\"cpu\"");
  if (ordinal >= census.count) {
    fail(ErrorKind::Config, "there is no cuda:", ordinal, ", since this process sees ", census.count,
         " GPU(s); use fewer ranks, or let ranks share one with device=\"cuda:0\"");
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU");
  Gpu gpu{.ordinal = ordinal, .name = properties.name};
  cudaError_t status = cudaSetDevice(ordinal);
  if (status == cudaSuccess) status = loaded_architecture(gpu.architecture);
  if (status == cudaErrorMemoryAllocation) check(status, "start using the GPU");
  if (status != cudaSuccess) {
    cudaGetLastError();
    const int card = 10 * properties.major + properties.minor;
    fail(ErrorKind::Device, gpu.name, " (sm_", card, ") cannot run this build, made for ", SHARDWISE_CUDA_ARCHITECTURES,
         ": ", cudaGetErrorString(status), "; install again with CUDAARCHS=", card, ", or use device=\"cpu\"");
  }
  return gpu;
}

void check_supported(const ModelSpec& spec, DType dtype, const Gpu& gpu) {
  if (spec.head_dim > kMaxHeadSize) {
    fail(ErrorKind::Config, "the model's head size is ", spec.head_dim, ", and the GPU kernels go up to ", kMaxHeadSize,
         "; use device=\"cpu\"");
  }
  if (spec.hidden > kMaxHidden) {
    fail(ErrorKind::Config, "the model's hidden size is ", spec.hidden, ", and the GPU kernels go up to ", kMaxHidden,
         "; use device=\"cpu\"");
  }
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, gpu.ordinal), "describe the GPU");
  if (dtype == DType::BFloat16 && major < 8) {
    fail(ErrorKind::Config, "cuBLASLt has no bfloat16 on ", gpu.name, R"(; use dtype="float16" or "float32")");
  }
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

std::vector<RankDevice> open_devices(const ModelSpec& spec, const ShardPlan& plan, const std::vector<int>& ordinals,
                                     int threads, const DeviceOptions& options) {
  std::vector<RankDevice> devices(ordinals.size());
  std::vector<CudaBackend*> backends;
  for (size_t rank = 0; rank < ordinals.size(); ++rank) {
    const Gpu gpu = select_gpu(ordinals[rank]);
    check_supported(spec, options.dtype, gpu);
    auto backend = std::make_unique<CudaBackend>(gpu, options.dtype, threads, options.library_folders);
    // Ranks must agree on which steps are graphs, because graphs wait for each other in another way.
    if (rank > 0 &&
        has_tensor_cores(backend->queue(), options.dtype) != has_tensor_cores(backends[0]->queue(), options.dtype)) {
      fail(ErrorKind::Config, backend->traits().description, " and ", backends[0]->traits().description,
           " are too far apart in age to share a 16-bit model; use cards of one kind, or dtype=\"float32\"");
    }
    backends.push_back(backend.get());
    devices[rank].backend = std::move(backend);
  }
  std::vector<std::unique_ptr<Collective>> collectives = connect_gpus(plan, backends, options.timeout);
  for (size_t rank = 0; rank < devices.size(); ++rank) devices[rank].collective = std::move(collectives[rank]);
  return devices;
}

double measure_read_rate(int ordinal) {
  constexpr size_t kBytes = size_t{4} << 30;  // Far more than L2, and long beside a launch.
  constexpr int kPasses = 10;
  Queue queue(select_gpu(ordinal).architecture);
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "report its free memory");
  const size_t bytes = std::min(kBytes, free / 2) >> 20 << 20;
  MemoryLedger ledger;
  const Buffer buffer = device_memory(bytes, Use::Workspace, ledger);
  check(cudaMemsetAsync(buffer.data(), 0x3c, bytes, queue.stream()), "fill memory");

  const Event start = make_event(cudaEventDefault);
  const Event stop = make_event(cudaEventDefault);
  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    check(cudaEventRecord(start.get(), queue.stream()), "time a kernel");
    read_memory(queue, buffer.data(), bytes);
    check(cudaEventRecord(stop.get(), queue.stream()), "time a kernel");
    queue.synchronize();
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "time a kernel");
    best = std::max(best, static_cast<double>(bytes) / milliseconds * 1000);
  }
  return best;
}

}  // namespace shardwise::cuda
