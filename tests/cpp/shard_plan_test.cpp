#include "model/shard_plan.hpp"

#include <algorithm>

#include "support.hpp"

namespace shardwise {
namespace {

Range heads_of(const Shard& shard, const ModelSpec& spec) {
  return shard.split_heads(spec.all<AttentionSpec>().front()->heads, 8, WeightFormat::Dense).own;
}

template <class Axis>
void expect_partition(const ShardPlan& plan, Axis axis, int size, int unit) {
  int next = 0;
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    const Range range = std::invoke(axis, plan.shard(rank));
    ASSERT_EQ(range.begin, next);
    ASSERT_LE(range.size(), unit * ceil_div(ceil_div(size, unit), plan.ranks()));
    next = range.end;
  }
  ASSERT_EQ(next, size);
}

TEST(ShardPlan, EveryRankCountSharesEverythingOutEvenly) {
  for (const auto& [heads, kv_heads] : {std::pair{5, 5}, {12, 4}, {32, 8}, {71, 1}}) {
    const ModelSpec spec = small_spec(heads, kv_heads, 11001);
    for (int ranks = 1; ranks <= heads; ++ranks) {
      const ShardPlan plan(spec, ranks);
      expect_partition(plan, [&](const Shard& shard) { return heads_of(shard, spec); }, heads, 1);
      expect_partition(
          plan, [](const Shard& shard) { return shard.split_columns(11001, WeightFormat::Dense).own; }, 11001, 64);
      expect_partition(plan, &Shard::vocabulary, spec.vocabulary, kTile);
      for (int rank = 0; rank < ranks; ++rank) {
        EXPECT_EQ(std::ranges::count(plan.collectives().slots, rank, &SumSlot::rank), 1);
      }
    }
  }
}

/// A sum written out with its brackets.
struct Formula {
  std::string text;

  Formula operator+(const Formula& other) const {
    return text.empty() || other.text.empty() ? Formula{text + other.text}
                                              : Formula{"(" + text + "+" + other.text + ")"};
  }
};

/// For an MLP of 640 columns.
std::string mlp_formula(const ShardPlan& plan) {
  Formula slots[kLeaves];
  for (int index = 0; index < kLeaves; ++index) {
    const SumSlot slot = plan.collectives().slots[index];
    if (slot.rank < 0) continue;
    const Split split = plan.shard(slot.rank).split_columns(640, WeightFormat::Dense);
    const Range part = split.order.parts[slot.part];
    Formula leaves[kLeaves];
    for (int leaf = 0; leaf < part.size(); ++leaf) {
      const Range run = split.order.leaves[part.begin + leaf].runs[0];
      leaves[leaf].text = str_cat(split.own.begin + run.begin, ":", split.own.begin + run.end);
    }
    slots[index] = tree_sum(leaves);
  }
  return tree_sum(slots).text;
}

TEST(ShardPlan, TheOrderOfAdditionsIgnoresTheRankCount) {
  const ModelSpec spec = small_spec(12, 12, 640);
  const std::string expected = "(((0:64+64:160)+(160:224+224:320))+((320:384+384:480)+(480:544+544:640)))";
  for (const int ranks : {1, 2, 4, 8}) EXPECT_EQ(mlp_formula(ShardPlan(spec, ranks)), expected);
  for (int ranks = 1; ranks <= kLeaves; ++ranks)
    EXPECT_EQ(mlp_formula(ShardPlan(spec, ranks, Cuts::OnLeaves)), expected);
  EXPECT_TRUE(fails_with(ErrorKind::Config, "tp=9", [&] { return ShardPlan(spec, 9, Cuts::OnLeaves); }));
}

TEST(ShardPlan, StagesTakeEvenRunsOfTheLayersAndTheLastHasTheFewest) {
  ModelSpec spec = small_spec();
  spec.layers.resize(26, spec.layers.front());
  for (int stages = 1; stages <= 26; ++stages) {
    const ShardPlan plan(spec, 2, Cuts::Even, stages);
    ASSERT_EQ(plan.ranks(), 2 * stages);
    Range layers;
    for (int number = 0; number < plan.ranks(); number += 2) {
      EXPECT_EQ(plan.shard(number + 1).number(), number + 1);
      EXPECT_EQ(plan.shard(number).layers(spec).begin, layers.end);
      layers = plan.shard(number).layers(spec);
      EXPECT_LE(layers.size(), ceil_div(26, stages));
    }
    EXPECT_EQ(layers.end, 26);
    EXPECT_EQ(layers.size(), 26 / stages);
  }
  EXPECT_TRUE(fails_with(ErrorKind::Config, "pp=27", [&] { return ShardPlan(spec, 1, Cuts::Even, 27); }));
}

TEST(ShardPlan, LayersThatShareACacheStayInOneStage) {
  ModelSpec spec = small_spec();
  spec.layers.resize(10, spec.layers.front());
  for (int layer = 5; layer < 10; ++layer) std::get<AttentionSpec>(spec.layers[layer][0]).kv_distance = layer - 4;
  for (int stages = 1; stages <= 5; ++stages) {
    const ShardPlan plan(spec, 1, Cuts::Even, stages);
    Range layers;
    for (int stage = 0; stage < stages; ++stage) {
      EXPECT_EQ(plan.shard(stage).layers(spec).begin, layers.end);
      layers = plan.shard(stage).layers(spec);
      EXPECT_GT(layers.size(), 0);
    }
    EXPECT_LE(layers.begin, 4);
    EXPECT_EQ(layers.end, 10);
  }
  EXPECT_TRUE(fails_with(ErrorKind::Config, "use pp=5", [&] { return ShardPlan(spec, 1, Cuts::Even, 6); }));
}

TEST(ShardPlan, CutsOnLeavesServeEveryCountUpToTheHeads) {
  for (int heads = 1; heads <= 20; ++heads) {
    const ModelSpec spec = small_spec(heads, heads, 640);
    for (int ranks = 1; ranks <= std::min(heads, kLeaves); ++ranks) {
      const ShardPlan plan(spec, ranks, Cuts::OnLeaves);
      EXPECT_EQ(mlp_formula(plan), mlp_formula(ShardPlan(spec, 1)));
      EXPECT_EQ(heads_of(plan.shard(ranks - 1), spec).end, heads);
      for (int rank = 0; rank < ranks; ++rank) {
        EXPECT_EQ(heads_of(plan.shard(rank), spec).begin, rank == 0 ? 0 : heads_of(plan.shard(rank - 1), spec).end);
        EXPECT_GT(heads_of(plan.shard(rank), spec).size(), 0);
      }
    }
  }
}

}  // namespace
}  // namespace shardwise
