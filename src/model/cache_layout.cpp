#include "model/cache_layout.hpp"

#include <algorithm>
#include <map>

namespace shardwise {
namespace {

using StageStates = std::span<const std::vector<StateSpec>>;

/// The number of a window's `ordinal`-th group, which is added if no earlier stage has needed it.
int group_for(int window, int ordinal, std::vector<int>& windows) {
  for (int group = 0; group < std::ssize(windows); ++group) {
    if (windows[group] == window && ordinal-- == 0) return group;
  }
  windows.push_back(window);
  return static_cast<int>(windows.size()) - 1;
}

/// Fills a stage's groups in turn, with up to `limit` of a lone rank's bytes each. Returns the bytes of the fullest.
size_t pack_stage(std::span<const StateSpec> states, size_t limit, bool is_own, CacheLayout& layout) {
  struct OpenGroup {
    CacheLayout::Place next;
    size_t whole_bytes = 0;
    int opened = 0;  // Groups of this window so far.
  };
  std::map<int, OpenGroup> open;  // By window.
  size_t fullest = 0;
  for (const StateSpec& state : states) {
    OpenGroup& group = open[state.window];
    if (group.opened == 0 || group.whole_bytes + state.whole_bytes > limit)
      group = {.next = {.group = group_for(state.window, group.opened, layout.windows)}, .opened = group.opened + 1};
    if (is_own) layout.places.push_back(group.next);
    group.next.offset += state.bytes;
    group.whole_bytes += state.whole_bytes;
    if (is_own) layout.page_bytes = std::max(layout.page_bytes, group.next.offset);
    fullest = std::max(fullest, group.whole_bytes);
  }
  return fullest;
}

struct PageSizes {
  std::vector<size_t> limits;  // Those worth trying, largest first.
  size_t largest_stage = 0;
};

PageSizes page_sizes(StageStates stages) {
  PageSizes sizes;
  for (const std::vector<StateSpec>& states : stages) {
    std::map<int, size_t> sums;  // By window.
    size_t total = 0;
    for (const StateSpec& state : states) {
      sizes.limits.push_back(sums[state.window] += state.whole_bytes);
      total += state.whole_bytes;
    }
    sizes.largest_stage = std::max(sizes.largest_stage, total);
  }
  std::ranges::sort(sizes.limits, std::greater{});
  return sizes;
}

}  // namespace

// Small pages waste less in groups that are not full, but each group adds a page table to every step. All stages take
// one limit, since each must hold a page for every group that any of them has.
CacheLayout::CacheLayout(StageStates stages, int own) {
  constexpr double kCostOfGroup = 0.005;  // As a share of the cache's memory.
  constexpr size_t kMostTries = 128;
  const auto [limits, total] = page_sizes(stages);
  double least_cost = 0;
  for (size_t index = 0; index < limits.size(); index += 1 + limits.size() / kMostTries) {
    CacheLayout tried;
    size_t fullest = 0;
    for (int stage = 0; stage < std::ssize(stages); ++stage)
      fullest = std::max(fullest, pack_stage(stages[stage], limits[index], stage == own, tried));
    const double share = static_cast<double>(fullest) / static_cast<double>(total);
    const double cost = (share + kCostOfGroup) * static_cast<double>(tried.windows.size());
    if (index > 0 && cost >= least_cost) continue;
    least_cost = cost;
    *this = std::move(tried);
  }
}

}  // namespace shardwise
