#pragma once

#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

namespace shardwise {

/// Where callers leave the ids of cancelled requests, so that a step need not look at every request that waits.
class Cancellations {
 public:
  void add(uint64_t id) {
    const std::scoped_lock lock(mutex_);
    ids_.push_back(id);
  }

  std::vector<uint64_t> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(ids_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<uint64_t> ids_;
};

}  // namespace shardwise
