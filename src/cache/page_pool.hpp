#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "cache/prefix_index.hpp"

namespace shardwise {

/// Hands out page numbers of the KV cache, which are the same on every rank, and grows the cache on demand.
///
/// A page in the prefix index keeps its contents when it is released. It is taken for other use only once the cache
/// cannot grow, or too many such pages are idle: the longest unused first, and of one sequence the last page first.
class PagePool {
 public:
  /// Adds `count` pages on every rank, or on none and returns false.
  using Grow = std::function<bool(int count)>;

  /// The cache never passes `capacity` pages, nor keeps more than `idle_limit` for the prefix index alone.
  PagePool(int capacity, int growth_limit, Grow grow, int idle_limit = INT32_MAX)
      : capacity_(capacity), growth_limit_(growth_limit), idle_limit_(idle_limit), grow_(std::move(grow)) {}

  /// The most pages of this size that are taken ahead of need.
  static int growth_limit_for(size_t page_bytes);

  /// The size that a cache grows to for `pages`: a power of two, and beyond the limit a multiple of it. It does not
  /// depend on how the cache got there, so it can be planned.
  static int64_t size_for(int64_t pages, int growth_limit);

  /// `count` pages with one hold on each. Returns nothing, and changes nothing, if the cache lacks them.
  std::optional<std::vector<int32_t>> take(int count);

  /// One more hold on each of the pages. A page is free once every hold on it is released. Both skip kNoPage.
  std::vector<int32_t> share(std::span<const int32_t> pages);
  void release(std::vector<int32_t>& pages);

  /// Takes pages out of the prefix index, which must have them.
  void discard(std::span<const int32_t> pages);

  /// Empties the prefix index. With `forgets_pages`, the cache then grows again from nothing. No page may be held.
  void clear(bool forgets_pages);

  /// Only pages that are held may be added to it.
  PrefixIndex& prefixes() { return prefixes_; }

  int capacity() const { return capacity_; }
  int cached() const { return static_cast<int>(cached_.size()); }
  int in_use() const { return size() - static_cast<int>(free_.size()) - cached(); }

 private:
  int size() const { return static_cast<int>(holds_.size()); }
  bool find_free(int missing);
  bool try_grow(int count);
  void evict(int count);

  int capacity_;
  int growth_limit_;
  int idle_limit_;
  Grow grow_;
  std::vector<int32_t> holds_;  // On each page.
  std::vector<int32_t> free_;
  PrefixIndex prefixes_;
  std::list<int32_t> cached_;                            // In the index and not held, longest unused first.
  std::vector<std::list<int32_t>::iterator> cached_at_;  // For each page, while it is in that list.
};

}  // namespace shardwise
