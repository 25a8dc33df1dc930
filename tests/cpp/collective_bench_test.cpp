#include "runtime/collective_bench.hpp"

#include <gtest/gtest.h>

#include <utility>

#include "core/errors.hpp"
#include "cpu/open.hpp"

namespace shardwise {
namespace {

constexpr int kBenchHidden = 80;
constexpr int kBenchRows = 5;
constexpr Exchange kExchanges[] = {Exchange::AllReduce, Exchange::Gather, Exchange::GatherLogits, Exchange::Broadcast,
                                   Exchange::Shift};

/// Three ranks, of which two have several partial sums, and a vocabulary that ends inside a tile.
CollectivePlan uneven_plan() {
  return {.shares = {{1, {0, 32}}, {2, {32, 64}}, {2, {64, 90}}},
          .slots = {{0, 0}, {}, {1, 0}, {}, {1, 1}, {2, 0}, {2, 1}, {}}};
}

ExchangeResult measure_on(std::vector<RankDevice> devices, Exchange exchange, int rows = kBenchRows) {
  CollectiveBench bench(uneven_plan(), std::move(devices), std::make_shared<ProcessGroup>(), kBenchHidden);
  return bench.measure(exchange, rows, Seconds(0));
}

TEST(CollectiveBench, FindsSoundExchangesRight) {
  for (const Exchange exchange : kExchanges) {
    const ExchangeResult result = measure_on(cpu::open_devices(uneven_plan(), {.stages = 2}), exchange);
    EXPECT_GT(result.checked, 0U) << static_cast<int>(exchange);
    EXPECT_EQ(result.wrong, 0U) << static_cast<int>(exchange);
  }
}

TEST(CollectiveBench, NoticesATermThatASumLacks) {
  CollectivePlan lacking = uneven_plan();
  lacking.slots[4] = {};
  const ExchangeResult result = measure_on(cpu::open_devices(lacking, {}), Exchange::AllReduce);
  EXPECT_GT(result.wrong, result.checked / 2);
}

TEST(CollectiveBench, NoticesDataFromTheWrongRank) {
  for (const Exchange exchange : std::span(kExchanges).subspan(1)) {
    std::vector<RankDevice> devices = cpu::open_devices(uneven_plan(), {.stages = 2});
    std::swap(devices[exchange == Exchange::Broadcast ? 0 : 1], devices[2]);
    EXPECT_GT(measure_on(std::move(devices), exchange).wrong, 0U) << static_cast<int>(exchange);
  }
}

TEST(CollectiveBench, RefusesNoRowsAndAShiftWithoutStages) {
  EXPECT_THROW(measure_on(cpu::open_devices(uneven_plan(), {}), Exchange::AllReduce, 0), Error);
  EXPECT_THROW(measure_on(cpu::open_devices(uneven_plan(), {}), Exchange::Shift), Error);
}

}  // namespace
}  // namespace shardwise
