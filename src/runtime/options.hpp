#pragma once

#include <map>
#include <optional>
#include <string>

#include "model/draft_spec.hpp"
#include "runtime/devices.hpp"

namespace shardwise {

/// The source is a model in memory, which its owner frees tensor by tensor as it is read.
struct HandOver {
  std::map<std::string, size_t> released;  // Bytes, by device name.
  std::string fingerprint;                 // Of its weights, which the engine cannot look at beforehand.
};

/// What the caller keeps on the device of this process's first rank: a vision tower.
struct Neighbour {
  size_t bytes = 0;
  size_t coming = 0;  // Of those, the ones that it has yet to take.
};

struct EngineOptions {
  DeviceOptions devices;
  std::optional<size_t> kv_cache_bytes;  // For each rank; by default 90% of what is free after loading.
  CacheFormat cache_format = CacheFormat::Dense;
  bool prefix_cache = false;   // Generation reuses the pages of earlier requests that began alike.
  bool led = false;            // In a process group, rank 0 alone submits requests, and the others follow().
  int max_batched_tokens = 0;  // The most tokens in a step; 0 lets the back end choose.
  int min_tokens = 1;          // Loading fails unless a sequence of this length fits.
  Speculation speculation;
  std::optional<HandOver> hand_over;
  std::map<std::string, size_t> freed_after_loading;  // Bytes, by device name, that the KV cache may count on.
  Neighbour neighbour;
  std::optional<ForcedOffload> forced_offload;
};

}  // namespace shardwise
