#include "cluster.hpp"
#include "support.hpp"

namespace shardwise::comm_tests {
namespace {

std::vector<std::shared_ptr<ProcessGroup>> split_all(Cluster& cluster, int groups) {
  std::vector<std::shared_ptr<ProcessGroup>> stages(cluster.size());
  cluster.run([&](int rank) { stages[rank] = cluster.group(rank)->split(groups); });
  return stages;
}

// In "aabcdd" the outer stages share memory, and the middle one takes the relay.
constexpr const char* kThreeStages[] = {"aaaaaa", "aabcdd", "ababab"};

TEST(ProcessGroup, BroadcastsAnySizeFromAnyRoot) {
  for (const char* layout : {"aaa", "aab"}) {
    Cluster cluster(layout);
    int root = 0;
    for (const size_t count : {0, 1, 256 << 10, (256 << 10) + 1, (8 << 20) + 5}) {
      const std::vector<std::byte> wanted = pattern(++root, count);
      cluster.run([&](int rank) {
        std::vector<std::byte> bytes = rank == root % 3 ? wanted : std::vector<std::byte>(count);
        cluster.group(rank)->broadcast(root % 3, bytes);
        EXPECT_TRUE(std::ranges::equal(bytes, wanted)) << layout << ", " << count << " bytes";
        const std::string text(count % 40'000, 'x');
        EXPECT_EQ(cluster.group(rank)->broadcast(rank == root % 3 ? text : "unheard", root % 3), text);
      });
    }
  }
}

TEST(ProcessGroup, GathersMessagesOfUnlikeLengthsAcrossHosts) {
  const std::vector<std::string> messages{"", std::string(1020, 'a'), std::string(1021, 'b'),
                                          std::string(ProcessGroup::kMaxMessage, 'c')};
  Cluster cluster("abcd");
  cluster.run([&](int rank) { EXPECT_EQ(cluster.group(rank)->all_gather(messages[rank]), messages); });
}

TEST(SplitGroup, NumbersItsRanksFromZeroAndKeepsItsOwnPace) {
  for (const std::string layout : kThreeStages) {
    Cluster cluster(layout);
    const auto stages = split_all(cluster, 3);
    cluster.run([&](int rank) {
      ProcessGroup& stage = *stages[rank];
      const int first = rank - rank % 2;
      EXPECT_EQ(std::tuple(stage.rank(), stage.size(), stage.model_rank()), std::tuple(rank % 2, 2, rank));
      EXPECT_EQ(stage.spans_hosts(), layout[first] != layout[first + 1]);
      EXPECT_EQ(stage.host_of(1), layout[first + 1] - 'a');
      for (int tick = 0; tick < 3; ++tick) {
        for (int round = 0; round <= first; ++round)
          EXPECT_EQ(stage.all_gather_values<int>({rank + round}), (std::vector{first + round, first + round + 1}));
        EXPECT_EQ(cluster.group(rank)->all_reduce_min(tick - rank), tick - 5);
      }
    });
  }
}

TEST(SplitGroup, AStageOfOneIsAloneAndStillBreaksWithTheModel) {
  EXPECT_TRUE(std::make_shared<ProcessGroup>()->split(4)->is_alone());
  Cluster cluster("aaa");
  EXPECT_TRUE(fails_with(ErrorKind::Config, "use a pp that divides 3", [&] { cluster.group(0)->split(2); }));
  const auto stages = split_all(cluster, 3);
  EXPECT_TRUE(stages[1]->is_alone());
  EXPECT_FALSE(stages[1]->is_broken());
  stages[2]->abort("has failed");
  EXPECT_TRUE(fails_with(ErrorKind::State, "rank 2 has failed", [&] { stages[1]->check(); }));
}

TEST(SplitGroup, ErrorsNameRanksAsTheModelDoes) {
  Cluster cluster("aaaa");
  const auto stages = split_all(cluster, 2);
  on_ranks(2, [&](int rank) {
    const auto refuse = [&] {
      if (rank == 1) fail(ErrorKind::Input, "no");
    };
    EXPECT_TRUE(
        fails_with(ErrorKind::Input, rank == 0 ? "on rank 3, no" : "no", [&] { stages[2 + rank]->agree(refuse); }));
  });
  Barrier threads(2, Seconds(0.01), 4);
  EXPECT_TRUE(fails_with(ErrorKind::Timeout, "rank 4 waited 0.01 s for rank 5", [&] { threads.arrive_and_wait(0); }));
}

// A wait that ran into its deadline would be of the kind Timeout.
TEST(SplitGroup, WaitsEndWithTheReasonOfARankInAnotherStage) {
  for (const char* layout : kThreeStages) {
    for (const bool closes : {false, true}) {
      Cluster cluster(layout);
      const auto stages = split_all(cluster, 3);
      cluster.run([&](int rank) {
        if (rank == 0) return closes ? cluster.group(0)->close() : cluster.group(0)->abort("has failed");
        if (rank % 2 == 0) return;
        const ErrorKind kind = closes ? ErrorKind::Closed : ErrorKind::State;
        const std::string reason = closes ? "rank 0 has closed" : "rank 0 has failed";
        EXPECT_TRUE(fails_with(kind, reason, [&] { stages[rank]->barrier(); })) << layout;
        EXPECT_TRUE(stages[rank]->is_broken());
        EXPECT_TRUE(fails_with(kind, reason, [&] { stages[rank]->check(); })) << layout;
      });
    }
  }
}

TEST(SplitGroup, WaitsEndWhenAProcessOfAnotherStageIsGone) {
  Cluster cluster("aaaa");
  auto stages = split_all(cluster, 2);
  stages[3] = cluster.group(3) = nullptr;
  EXPECT_TRUE(fails_with(ErrorKind::State, "the process of rank 3 has ended", [&] { stages[0]->barrier(); }));
}

TEST(SplitGroup, ASlowStageStillGetsWhatARankSentBeforeItClosed) {
  for (const char* layout : {"abcd", "abcc"}) {
    Cluster cluster(layout);
    const auto stages = split_all(cluster, 2);
    std::vector<std::byte> sent = pattern(1, 16);
    cluster.group(0)->broadcast(0, sent);
    cluster.group(0)->close();
    on_ranks(2, [&](int index) {
      ProcessGroup& model = *cluster.group(2 + index);
      while (!model.is_broken()) std::this_thread::yield();
      if (index == 0) std::this_thread::sleep_for(Seconds(0.15));  // Long enough for the other to look for failures.
      for (int round = 0; round < 50; ++round) stages[2 + index]->barrier();
      std::vector<std::byte> received(sent.size());
      model.broadcast(0, received);
      EXPECT_EQ(received, sent);
      EXPECT_TRUE(fails_with(ErrorKind::Closed, "rank 0 has closed", [&] { model.barrier(); }));
    });
  }
}

}  // namespace
}  // namespace shardwise::comm_tests
