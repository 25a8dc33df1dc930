#include "model/cache_layout.hpp"

#include <algorithm>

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

TEST(CacheLayout, LayersThatAreAlikeShareOneGroup) {
  const CacheLayout layout(layers_of(80, 1));
  EXPECT_EQ(layout.windows, std::vector{0});
  EXPECT_EQ(layout.page_bytes, 80 * 32);
  EXPECT_EQ(CacheLayout(layers_of(48, 6)).windows.size(), 6);
}

TEST(CacheLayout, StatesNeverOverlapAndLittleIsWasted) {
  for (int count = 6; count <= 100; ++count) {
    for (const auto& [period, full_bytes] : {std::pair{2, 64}, {4, 64}, {6, 64}, {6, 32}, {5, 128}}) {
      const std::vector<StateSpec> states = layers_of(count, period, full_bytes);
      const CacheLayout layout(states);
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

}  // namespace
}  // namespace shardwise
