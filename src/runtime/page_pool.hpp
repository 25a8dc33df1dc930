#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace shardwise {

/// Hands out page numbers of the KV cache, which are the same on every rank, and grows the cache on demand.
class PagePool {
 public:
  /// Adds `count` pages on every rank, or on none and returns false.
  using Grow = std::function<bool(int count)>;

  /// The cache never passes `capacity` pages. It doubles as it grows, by at most `growth_limit` at a time.
  PagePool(int capacity, int growth_limit, Grow grow)
      : capacity_(capacity), growth_limit_(growth_limit), grow_(std::move(grow)) {}

  /// Extends `pages` to `count` entries. Returns false, and changes nothing, if the cache cannot.
  bool extend(std::vector<int32_t>& pages, int count);

  /// Takes all of `pages` back.
  void release(std::vector<int32_t>& pages);

  int capacity() const { return capacity_; }
  int in_use() const { return size_ - static_cast<int>(free_.size()); }

 private:
  bool try_grow(int count);

  int capacity_;
  int growth_limit_;
  Grow grow_;
  int size_ = 0;
  std::vector<int32_t> free_;
};

}  // namespace shardwise
