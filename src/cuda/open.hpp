#pragma once

// All that the rest of the engine knows of CUDA. A build without it links absent.cpp instead.

#include <vector>

#include "runtime/devices.hpp"

namespace shardwise::cuda {

GpuCensus count_gpus();
std::string describe_build();

Room look_at_gpu(int ordinal);
GpuFacts describe_gpu(int ordinal);

/// `ordinals` names the GPU of each rank of this process.
std::vector<RankDevice> open_devices(const ModelSpec& spec, const ShardPlan& plan, const std::vector<int>& ordinals,
                                     const DeviceOptions& options);

double measure_read_rate(int ordinal);

}  // namespace shardwise::cuda
