#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "core/errors.hpp"

namespace shardwise {

/// What an allocation is for, as `Model.memory()` reports it.
enum class Use : uint8_t { Weights, KvCache, Workspace, HostWeights };

struct MemoryUse {
  size_t weights = 0;
  size_t kv_cache = 0;
  size_t workspace = 0;
  size_t host_weights = 0;  // A GPU's that stay in the host's memory.

  size_t on_device() const { return weights + kv_cache + workspace; }
};

/// Owns one allocation of host or device memory.
class Buffer {
 public:
  using Release = std::function<void(std::byte*)>;

  Buffer() = default;
  Buffer(void* data, Release release) : data_(static_cast<std::byte*>(data), std::move(release)) {}

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(data_.get());
  }

 private:
  std::unique_ptr<std::byte, Release> data_;
};

/// Counts the bytes that one rank holds. It must outlive the buffers that it hands out.
class MemoryLedger {
 public:
  /// Takes ownership of `data` and counts it until the buffer is destroyed.
  Buffer track(void* data, size_t bytes, Use use, Buffer::Release release) {
    std::atomic<size_t>& total = totals_[static_cast<size_t>(use)];
    total += bytes;
    return {data, [&total, bytes, release = std::move(release)](std::byte* pointer) {
              release(pointer);
              total -= bytes;
            }};
  }

  void limit(size_t bytes) { limit_ = bytes; }

  /// Throws unless so many more bytes of the device stay within the limit.
  void require_room(size_t bytes) const {
    if (bytes <= limit_ - std::min(limit_, totals().on_device())) return;
    fail(ErrorKind::OutOfMemory, "another ", format_bytes(bytes),
         " would pass the cap on this rank's memory; raise memory (--memory), or send less at once");
  }

  MemoryUse totals() const { return {totals_[0], totals_[1], totals_[2], totals_[3]}; }

 private:
  std::array<std::atomic<size_t>, 4> totals_{};
  size_t limit_ = SIZE_MAX;
};

}  // namespace shardwise
