#pragma once

// All that the rest of the engine knows of CUDA. A build without it links absent.cpp instead.

#include <vector>

#include "runtime/devices.hpp"

namespace shardwise::cuda {

GpuCensus count_gpus();

/// `ordinals` names each rank's GPU. `threads` is how many each rank may load with.
std::vector<RankDevice> open_devices(const ModelSpec& spec, const ShardPlan& plan, const std::vector<int>& ordinals,
                                     int threads, const DeviceOptions& options);

double measure_read_rate(int ordinal);

}  // namespace shardwise::cuda
