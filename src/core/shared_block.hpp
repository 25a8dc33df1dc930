#pragma once

#include <cstddef>
#include <cstdint>

#include "core/buffer.hpp"
#include "core/file.hpp"

namespace shardwise {

/// Zeroed memory that other processes of the same user on this host can map.
///
/// It has no name in any file system, so it cannot be left behind, and the size of /dev/shm does not limit it.
/// Others reach it through the creator's descriptor, while the creator holds it.
class SharedBlock {
 public:
  struct Handle {
    int32_t process = 0;
    int32_t descriptor = -1;
    uint64_t token = 0;  // Tells this block from whatever reuses the two numbers.
    uint64_t bytes = 0;
  };

  SharedBlock() = default;
  explicit SharedBlock(size_t bytes);
  explicit SharedBlock(const Handle& handle);

  const Handle& handle() const { return handle_; }
  std::byte* data() const { return mapping_.data(); }

  /// A claim on a number lasts until the block is destroyed or the process ends, however it ends.
  void claim(int number) const;
  bool is_claimed_by_another(int number) const;

 private:
  void map();

  Handle handle_;
  Descriptor descriptor_;
  Buffer mapping_;
};

}  // namespace shardwise
