#pragma once

#include <string>
#include <utility>

#include "cuda/open.hpp"
#include "load/source.hpp"

namespace shardwise {

/// Memory on a GPU that the caller keeps alive, and has finished writing.
class GpuStorage final : public Storage {
 public:
  GpuStorage(std::string name, int gpu, const std::byte* data, size_t bytes)
      : name_(std::move(name)), gpu_(gpu), data_(data), size_(bytes) {}

  const std::string& name() const override { return name_; }
  size_t size() const override { return size_; }
  void read(size_t offset, size_t bytes, std::byte* to) const override {
    cuda::read_from_gpu(gpu_, data_ + offset, {to, bytes});
  }
  const std::byte* address_on(int gpu) const override { return gpu == gpu_ ? data_ : nullptr; }

 private:
  std::string name_;
  int gpu_;
  const std::byte* data_;
  size_t size_;
};

}  // namespace shardwise
