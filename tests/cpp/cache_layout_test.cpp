#include "model/cache_layout.hpp"

#include <algorithm>
#include <utility>

#include "support.hpp"

namespace shardwise {
namespace {

/// Every `period`-th layer is full. This rank holds half of each.
std::vector<StateSpec> layers_of(int count, int period, size_t full_bytes = 64) {
  std::vector<StateSpec> states;
  for (int layer = 1; layer <= count; ++layer) {
    const bool is_full = layer % period == 0;
    const size_t bytes = is_full ? full_bytes : 64;
    states.push_back({.bytes = bytes / 2, .whole_bytes = bytes, .window = is_full ? 0 : 1024});
  }
  return states;
}

CacheLayout layout_of(const std::vector<StateSpec>& states) { return {{&states, 1}, 0}; }

TEST(CacheLayout, LayersThatAreAlikeShareOneGroup) {
  const CacheLayout layout = layout_of(layers_of(80, 1));
  EXPECT_EQ(layout.windows, std::vector{0});
  EXPECT_EQ(layout.page_bytes, 80 * 32);
  EXPECT_EQ(layout_of(layers_of(48, 6)).windows.size(), 6);
}

/// Each state has a place of its own, in a group that keeps its window. Groups have no gaps, and the fullest fills a
/// page.
void check_places(const CacheLayout& layout, const std::vector<StateSpec>& states) {
  ASSERT_EQ(layout.places.size(), states.size());
  std::vector<bool> taken(layout.page_bytes * layout.windows.size());
  std::vector<size_t> ends(layout.windows.size());
  for (size_t index = 0; index < states.size(); ++index) ends[layout.places[index].group] += states[index].bytes;
  EXPECT_EQ(std::ranges::max(ends), layout.page_bytes);
  for (size_t index = 0; index < states.size(); ++index) {
    const auto [group, offset] = layout.places[index];
    ASSERT_TRUE(layout.windows[group] == 0 || layout.windows[group] == states[index].window);
    ASSERT_LE(offset + states[index].bytes, ends[group]);
    for (size_t byte = 0; byte < states[index].bytes; ++byte) {
      ASSERT_FALSE(taken[group * layout.page_bytes + offset + byte]);
      taken[group * layout.page_bytes + offset + byte] = true;
    }
  }
}

/// For a page of tokens, within the window or beyond it.
size_t needed_bytes(const std::vector<StateSpec>& states, bool beyond) {
  size_t bytes = 0;
  for (const StateSpec& state : states) bytes += beyond && state.window > 0 ? 0 : state.bytes;
  return bytes;
}

size_t held_bytes(const CacheLayout& layout, bool beyond) {
  return layout.page_bytes * (beyond ? std::ranges::count(layout.windows, 0) : std::ssize(layout.windows));
}

/// No stage holds much more than the neediest needs. A state is never cut, so a small one may leave a gap.
void check_stages(const std::vector<std::vector<StateSpec>>& stages) {
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const CacheLayout layout(stages, stage);
    ASSERT_EQ(layout.windows, CacheLayout(stages, 0).windows);
    check_places(layout, stages[stage]);
    for (const bool beyond : {false, true}) {
      size_t most = 0;
      for (const std::vector<StateSpec>& states : stages) most = std::max(most, needed_bytes(states, beyond));
      EXPECT_LE(held_bytes(layout, beyond), most + std::max<size_t>(most / (beyond ? 5 : 10), 32));
    }
  }
}

TEST(CacheLayout, StatesNeverOverlapAndLittleIsWasted) {
  for (int count = 6; count <= 100; ++count) {
    for (const auto& [period, full_bytes] : {std::pair{2, 64}, {4, 64}, {6, 64}, {6, 32}, {5, 128}}) {
      SCOPED_TRACE(str_cat(count, " layers, period ", period, ", full layers of ", full_bytes));
      check_stages({layers_of(count, period, full_bytes)});
    }
  }
}

TEST(CacheLayout, StagesShareTheirGroupsAndHoldOnlyTheirOwnStates) {
  for (const auto& [count, period] : {std::pair{32, 1}, {26, 2}, {42, 2}, {26, 6}, {34, 6}, {48, 6}, {62, 6}}) {
    const std::vector<StateSpec> states = layers_of(count, period);
    for (const int stages : {2, 3, 4, 8}) {
      SCOPED_TRACE(str_cat(count, " layers, period ", period, ", ", stages, " stages"));
      std::vector<std::vector<StateSpec>> parts;
      for (int stage = 0; stage < stages; ++stage) {
        const Range layers = even_part(count, stages, stage);
        parts.emplace_back(states.begin() + layers.begin, states.begin() + layers.end);
      }
      check_stages(parts);
    }
  }
}

TEST(CacheLayout, AStageOfWindowedLayersSharesTheGroupOfAStageOfFullOnes) {
  const std::vector stages{layers_of(14, 1), layers_of(14, 15)};
  check_stages(stages);
  EXPECT_EQ(CacheLayout(stages, 1).windows, std::vector{0});
}

TEST(CacheLayout, RecurrentStateTakesAsManyPagesOnEveryRankAndFitsThem) {
  const std::vector<std::vector<StateSpec>> stages{{{.bytes = 500, .whole_bytes = 1000, .usual_bytes = 500}}, {}};
  for (const size_t slot_bytes : {48, 500, 700}) {
    const auto layout_with = [&](int own, int stage) {
      const RecurrentSlots slots[] = {{slot_bytes, own, 20}, {slot_bytes, own, 30}};
      return CacheLayout(stages, stage, slots);
    };
    EXPECT_EQ(layout_with(30, 1).page_bytes, std::max<size_t>(500 / slot_bytes, 1) * slot_bytes);
    for (int own = 0; own <= 60; ++own) {
      for (const int stage : {0, 1}) {
        const CacheLayout layout = layout_with(own, stage);
        EXPECT_EQ(layout.state_pages, layout_with(20, 0).state_pages);
        EXPECT_GE(layout.state_pages * layout.state.slots_per_page, own);
        EXPECT_LE(layout.state.slots_per_page * layout.state.slot_bytes, layout.page_bytes);
      }
    }
  }
}

}  // namespace
}  // namespace shardwise
