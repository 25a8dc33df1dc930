#include "model/cache_layout.hpp"

#include <algorithm>
#include <climits>
#include <map>

namespace shardwise {
namespace {

/// The tokens that a window keeps.
int reach(int window) { return window > 0 ? window : INT_MAX; }

struct NumberedState : StateSpec {
  size_t index = 0;  // Among its stage's.
};
using SortedStage = std::vector<NumberedState>;

SortedStage widest_first(std::span<const StateSpec> states) {
  SortedStage sorted;
  for (const StateSpec& state : states) sorted.push_back({state, sorted.size()});
  std::ranges::stable_sort(sorted, std::greater{}, [](const StateSpec& state) { return reach(state.window); });
  return sorted;
}

struct Filling {
  size_t whole = 0;
  size_t usual = 0;

  void cover(const Filling& other) { *this = {std::max(whole, other.whole), std::max(usual, other.usual)}; }
};

/// Fills the groups in turn, with up to `limit` of a lone rank's bytes each. Returns the bytes of the fullest.
Filling pack_stage(const SortedStage& states, size_t limit, bool is_own, CacheLayout& layout) {
  if (is_own) layout.places.resize(states.size());
  CacheLayout::Place next;
  Filling filled;
  Filling fullest;
  for (const NumberedState& state : states) {
    if (filled.whole > 0 && filled.whole + state.whole_bytes > limit) {
      next = {.group = next.group + 1};
      filled = {};
    }
    if (next.group == std::ssize(layout.windows)) layout.windows.push_back(state.window);
    layout.windows[next.group] = std::ranges::max(layout.windows[next.group], state.window, {}, reach);
    if (is_own) layout.places[state.index] = next;
    next.offset += state.bytes;
    if (is_own) layout.page_bytes = std::max(layout.page_bytes, next.offset);
    filled = {filled.whole + state.whole_bytes, filled.usual + state.usual_bytes};
    fullest.cover(filled);
  }
  return fullest;
}

struct Needs {
  std::vector<size_t> limits;   // Those worth trying, largest first.
  std::map<int, size_t> bytes;  // By reach: of the states that keep as many tokens, on the stage that has most.
};

Needs needs_of(std::span<const SortedStage> stages) {
  Needs needs;
  for (const SortedStage& states : stages) {
    size_t sum = 0;
    std::map<int, size_t> by_window;
    for (const StateSpec& state : states) {
      needs.limits.push_back(sum += state.whole_bytes);
      needs.limits.push_back(by_window[state.window] += state.whole_bytes);
      size_t& most = needs.bytes[reach(state.window)];
      most = std::max(most, sum);
    }
  }
  size_t wider = 0;
  for (auto it = needs.bytes.rbegin(); it != needs.bytes.rend(); ++it) wider = it->second = std::max(wider, it->second);
  std::ranges::sort(needs.limits, std::greater{});
  needs.limits.erase(std::unique(needs.limits.begin(), needs.limits.end()), needs.limits.end());
  return needs;
}

/// The share of memory that the groups hold beyond the neediest stage's needs. Sequences that outgrow a window are
/// rarer than those that do not, so each further window counts half as much.
double waste(const Needs& needs, std::span<const int> windows, size_t page_bytes) {
  double sum = 0;
  double weight = 1;
  for (const auto& need : needs.bytes) {
    const auto groups = std::ranges::count_if(windows, [&](int window) { return reach(window) >= need.first; });
    sum += weight * (static_cast<double>(page_bytes * groups) / static_cast<double>(need.second) - 1);
    weight /= 2;
  }
  return sum;
}

void add_state_pages(std::span<const RecurrentSlots> stages, int own, size_t usual_page, CacheLayout& layout) {
  for (const RecurrentSlots& slots : stages) {
    if (slots.usual == 0) continue;
    const size_t each = std::max<size_t>(usual_page / slots.bytes, 1);
    layout.state_pages = std::max(layout.state_pages, static_cast<int>(ceil_div<size_t>(slots.usual, each)));
  }
  if (layout.state_pages == 0 || stages[own].own == 0) return;
  layout.state = {.slots_per_page = ceil_div(stages[own].own, layout.state_pages), .slot_bytes = stages[own].bytes};
  layout.page_bytes = std::max(layout.page_bytes, layout.state.slot_bytes * layout.state.slots_per_page);
}

}  // namespace

// Small pages waste less in groups that are not full, but each group adds a page table to every step. All stages take
// one limit, since each must hold a page for every group that any of them has.
CacheLayout::CacheLayout(std::span<const std::vector<StateSpec>> stages, int own,
                         std::span<const RecurrentSlots> recurrent) {
  constexpr double kCostOfGroup = 0.005;  // As a share of the cache's memory.
  constexpr size_t kSmallestTried = 64;   // All of these are tried, and as many of the larger limits.
  std::vector<SortedStage> sorted(stages.size());
  std::ranges::transform(stages, sorted.begin(), widest_first);
  const Needs needs = needs_of(sorted);
  const size_t count = needs.limits.size();
  double least_cost = 0;
  size_t usual_page = 0;
  for (size_t index = 0; index < count; ++index) {
    if (index + kSmallestTried < count && index % (1 + count / kSmallestTried) != 0) continue;
    CacheLayout tried;
    Filling fullest;
    for (int stage = 0; stage < std::ssize(stages); ++stage)
      fullest.cover(pack_stage(sorted[stage], needs.limits[index], stage == own, tried));
    const double cost =
        waste(needs, tried.windows, fullest.whole) + kCostOfGroup * static_cast<double>(tried.windows.size());
    if (index > 0 && cost >= least_cost) continue;
    least_cost = cost;
    usual_page = fullest.usual;
    *this = std::move(tried);
  }
  add_state_pages(recurrent, own, usual_page, *this);
}

}  // namespace shardwise
