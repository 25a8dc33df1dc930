#include "cache/page_pool.hpp"

#include <algorithm>
#include <bit>

#include "core/arithmetic.hpp"

namespace shardwise {

int PagePool::growth_limit_for(size_t page_bytes) {
  constexpr size_t kGrowthBytes = 512 << 20;
  return static_cast<int>(std::bit_floor(std::max<size_t>(kGrowthBytes / page_bytes, 1)));
}

int64_t PagePool::size_for(int64_t pages, int growth_limit) {
  if (pages > growth_limit) return round_up<int64_t>(pages, growth_limit);
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(pages)));
}

std::optional<std::vector<int32_t>> PagePool::take(int count) {
  const int missing = count - static_cast<int>(free_.size());
  if (missing > 0 && !find_free(missing)) return std::nullopt;
  std::vector<int32_t> pages(count);
  for (int32_t& page : pages) {
    page = free_.back();
    free_.pop_back();
    holds_[page] = 1;
  }
  return pages;
}

std::vector<int32_t> PagePool::share(std::span<const int32_t> pages) {
  for (const int32_t page : pages) {
    if (page != kNoPage && holds_[page]++ == 0) cached_.erase(cached_at_[page]);
  }
  return {pages.begin(), pages.end()};
}

void PagePool::release(std::vector<int32_t>& pages) {
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) {
    if (*page == kNoPage || --holds_[*page] > 0) continue;
    if (prefixes_.holds(*page)) {
      cached_at_[*page] = cached_.insert(cached_.end(), *page);
    } else {
      free_.push_back(*page);
    }
  }
  pages.clear();
  evict(cached() - idle_limit_);
}

void PagePool::discard(std::span<const int32_t> pages) {
  for (const int32_t page : pages) {
    prefixes_.forget(page);
    if (holds_[page] > 0) continue;
    cached_.erase(cached_at_[page]);
    free_.push_back(page);
  }
}

void PagePool::clear(bool forgets_pages) {
  evict(cached());
  if (!forgets_pages) return;
  holds_.clear();
  free_.clear();
  cached_at_.clear();
}

bool PagePool::find_free(int missing) {
  const int needed = missing - cached();  // New pages without which it fails.
  if (needed > capacity_ - size()) return false;
  const int generous =
      static_cast<int>(std::min<int64_t>(size_for(size() + missing, growth_limit_), capacity_)) - size();
  if (generous > 0 && try_grow(generous)) {
    missing -= generous;
  } else if (needed > 0) {
    if (needed == generous || !try_grow(needed)) return false;
    missing -= needed;
  }
  evict(missing);
  return true;
}

void PagePool::evict(int count) {
  for (; count > 0; --count) {
    prefixes_.forget(free_.emplace_back(cached_.front()));
    cached_.pop_front();
  }
}

bool PagePool::try_grow(int count) {
  if (!grow_(count)) return false;
  for (int page = size() + count - 1; page >= size(); --page) free_.push_back(page);
  holds_.resize(size() + count);
  cached_at_.resize(size());
  return true;
}

}  // namespace shardwise
