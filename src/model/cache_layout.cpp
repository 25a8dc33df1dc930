#include "model/cache_layout.hpp"

#include <algorithm>
#include <map>

namespace shardwise {
namespace {

/// Fills groups in turn, with up to `limit` of the whole model's bytes each. Returns the bytes of the fullest.
size_t pack_groups(std::span<const StateSpec> states, size_t limit, CacheLayout& layout) {
  struct OpenGroup {
    CacheLayout::Place next;
    size_t whole_bytes = 0;
  };
  std::map<int, OpenGroup> open;  // By window.
  size_t fullest = 0;
  layout = {};
  for (const StateSpec& state : states) {
    OpenGroup& group = open[state.window];
    if (group.whole_bytes == 0 || group.whole_bytes + state.whole_bytes > limit) {
      group = {{.group = static_cast<int>(layout.windows.size())}};
      layout.windows.push_back(state.window);
    }
    layout.places.push_back(group.next);
    group.next.offset += state.bytes;
    group.whole_bytes += state.whole_bytes;
    layout.page_bytes = std::max(layout.page_bytes, group.next.offset);
    fullest = std::max(fullest, group.whole_bytes);
  }
  return fullest;
}

}  // namespace

// Small pages waste less in groups that are not full, but each group adds a page table to every step.
CacheLayout::CacheLayout(std::span<const StateSpec> states) {
  constexpr double kCostOfGroup = 0.005;  // As a share of the cache's memory.
  constexpr size_t kMostTries = 128;
  std::map<int, size_t> sums;  // By window.
  std::vector<size_t> limits;
  for (const StateSpec& state : states) limits.push_back(sums[state.window] += state.whole_bytes);
  size_t total = 0;
  for (const auto& [window, sum] : sums) total += sum;
  std::ranges::sort(limits, std::greater{});

  double least_cost = 0;
  for (size_t index = 0; index < limits.size(); index += 1 + limits.size() / kMostTries) {
    CacheLayout tried;
    const auto share = static_cast<double>(pack_groups(states, limits[index], tried)) / static_cast<double>(total);
    const double cost = (share + kCostOfGroup) * static_cast<double>(tried.windows.size());
    if (index > 0 && cost >= least_cost) continue;
    least_cost = cost;
    *this = std::move(tried);
  }
}

}  // namespace shardwise
