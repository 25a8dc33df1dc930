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

TEST(CacheLayout, StatesNeverOverlapAndLittleIsWasted) {
  for (int count = 6; count <= 100; ++count) {
    for (const auto& [period, full_bytes] : {std::pair{2, 64}, {4, 64}, {6, 64}, {6, 32}, {5, 128}}) {
      const std::vector<StateSpec> states = layers_of(count, period, full_bytes);
      const CacheLayout layout = layout_of(states);
      std::vector<size_t> ends(layout.windows.size());
      size_t total = 0;
      for (size_t index = 0; index < states.size(); ++index) {
        const auto [group, offset] = layout.places[index];
        ASSERT_EQ(layout.windows[group], states[index].window);
        ASSERT_EQ(offset, ends[group]);
        ends[group] += states[index].bytes;
        total += states[index].bytes;
      }
      EXPECT_EQ(std::ranges::max(ends), layout.page_bytes);
      // A state is never cut, so one of the small ones may leave a gap whatever the page.
      EXPECT_LE(layout.page_bytes * ends.size(), total + std::max<size_t>(total / 10, 32))
          << count << " layers, period " << period;
    }
  }
}

TEST(CacheLayout, StagesShareTheirGroupsAndHoldOnlyTheirOwnStates) {
  for (const auto& [count, period] : {std::pair{32, 1}, {26, 2}, {42, 2}, {26, 6}, {34, 6}, {48, 6}, {62, 6}}) {
    const std::vector<StateSpec> states = layers_of(count, period);
    for (const int stages : {2, 3, 4}) {
      SCOPED_TRACE(str_cat(count, " layers, period ", period, ", ", stages, " stages"));
      std::vector<std::vector<StateSpec>> parts;
      for (int stage = 0; stage < stages; ++stage) {
        const Range layers = even_part(count, stages, stage);
        parts.emplace_back(states.begin() + layers.begin, states.begin() + layers.end);
      }
      for (int stage = 0; stage < stages; ++stage) {
        const CacheLayout layout(parts, stage);
        ASSERT_EQ(layout.windows, CacheLayout(parts, 0).windows);
        ASSERT_EQ(layout.places.size(), parts[stage].size());
        std::vector<size_t> ends(layout.windows.size());
        for (size_t index = 0; index < parts[stage].size(); ++index) {
          const auto [group, offset] = layout.places[index];
          ASSERT_EQ(layout.windows[group], parts[stage][index].window);
          ASSERT_EQ(std::exchange(ends[group], offset + 32), offset);
        }
        EXPECT_EQ(std::ranges::max(ends), layout.page_bytes);
        // Stages may differ by a layer of each kind, and a group may lack one.
        EXPECT_LE(layout.page_bytes * ends.size(), 32 * (ceil_div(count, stages) + 2));
      }
    }
  }
}

}  // namespace
}  // namespace shardwise
