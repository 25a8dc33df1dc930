#include "runtime/page_pool.hpp"

#include <algorithm>

namespace shardwise {

bool PagePool::extend(std::vector<int32_t>& pages, int count) {
  const int missing = count - static_cast<int>(pages.size() + free_.size());
  if (missing > 0) {
    if (missing > capacity_ - size_) return false;
    const int generous = std::clamp(std::min(size_, growth_limit_), missing, capacity_ - size_);
    if (!try_grow(generous) && (generous == missing || !try_grow(missing))) return false;
  }
  while (std::ssize(pages) < count) {
    pages.push_back(free_.back());
    free_.pop_back();
  }
  return true;
}

void PagePool::release(std::vector<int32_t>& pages) {
  free_.insert(free_.end(), pages.rbegin(), pages.rend());
  pages.clear();
}

bool PagePool::try_grow(int count) {
  if (!grow_(count)) return false;
  for (int page = size_ + count - 1; page >= size_; --page) free_.push_back(page);
  size_ += count;
  return true;
}

}  // namespace shardwise
