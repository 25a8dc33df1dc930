#include <bit>
#include <cmath>
#include <filesystem>
#include <fstream>

#include "core/dtype.hpp"
#include "core/host.hpp"
#include "core/shared_block.hpp"
#include "core/thread_pool.hpp"
#include "dist/barrier.hpp"
#include "support.hpp"

namespace shardwise {
namespace {

float widen(uint16_t bits, DType dtype) {
  float value = 0;
  convert(&bits, dtype, &value, DType::Float32, 1);
  return value;
}

uint16_t narrow(float value, DType dtype) {
  uint16_t bits = 0;
  convert(&value, DType::Float32, &bits, dtype, 1);
  return bits;
}

TEST(Convert, KnownValues) {
  EXPECT_EQ(widen(0x3c00, DType::Float16), 1);
  EXPECT_EQ(widen(0xfbff, DType::Float16), -65504);
  EXPECT_EQ(widen(0x0001, DType::Float16), 0x1p-24F);
  EXPECT_EQ(widen(0xc040, DType::BFloat16), -3);
  EXPECT_EQ(narrow(65519, DType::Float16), 0x7bff);
  EXPECT_EQ(narrow(65520, DType::Float16), 0x7c00);
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    EXPECT_EQ(widen(narrow(-INFINITY, dtype), dtype), -INFINITY);
    EXPECT_TRUE(std::isnan(widen(narrow(std::bit_cast<float>(0x7f800001), dtype), dtype)));
  }
}

TEST(Convert, EveryGapRoundsToTheNearestEven) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    for (uint16_t bits = 0; std::isfinite(widen(bits + 1, dtype)); ++bits) {
      const float low = widen(bits, dtype);
      const float middle = low + (widen(bits + 1, dtype) - low) / 2;
      ASSERT_EQ(narrow(low, dtype), bits);
      ASSERT_EQ(narrow(std::nextafter(middle, 0.0F), dtype), bits);
      ASSERT_EQ(narrow(middle, dtype), bits + bits % 2);
      ASSERT_EQ(narrow(-std::nextafter(middle, INFINITY), dtype), 0x8001 + bits);
    }
  }
}

TEST(ThreadPool, RunsEveryTaskOnceAndSurvivesAnException) {
  ThreadPool pool(5);
  EXPECT_TRUE(fails_with(ErrorKind::Input, "task 7", [&] {
    pool.for_each(20, [](int task, int) {
      if (task == 7) fail(ErrorKind::Input, "task 7");
    });
  }));
  std::vector<int> visits(103);
  for (int round = 0; round < 200; ++round) pool.for_each(103, [&](int task, int) { ++visits[task]; });
  EXPECT_EQ(visits, std::vector<int>(103, 200));
  for (int count = 0; count <= 103; ++count) pool.for_each_in_runs(count, [&](int task, int) { ++visits[task]; });
  for (int task = 0; task < 103; ++task) EXPECT_EQ(visits[task], 200 + 103 - task);
}

TEST(ThreadPool, RethrowsTheFailureThatCausedTheAbortAndNotThoseItWakes) {
  ThreadPool pool(4);
  std::atomic<int> aborts{0};
  const auto job = [&](int member) {
    if (member != 2) aborts.wait(0);
    fail(ErrorKind::State, "member ", member);
  };
  const auto wake = [&] {
    ++aborts;
    aborts.notify_all();
  };
  EXPECT_TRUE(fails_with(ErrorKind::State, "member 2", [&] { pool.run_or_abort(job, wake); }));
  EXPECT_EQ(aborts.load(), 1);
}

TEST(Barrier, NobodyPassesEarly) {
  Barrier barrier(6, Seconds(60));
  std::atomic<int> arrived{0};
  ThreadPool(6).run([&](int rank) {
    for (int round = 1; round <= 500; ++round) {
      ++arrived;
      barrier.arrive_and_wait(rank);
      EXPECT_GE(arrived, 6 * round);
    }
  });
}

TEST(Barrier, ATimeoutNamesTheMissingRank) {
  Barrier barrier(2, Seconds(0.01));
  EXPECT_TRUE(fails_with(ErrorKind::Timeout, "rank 0 waited 0.01 s for rank 1", [&] { barrier.arrive_and_wait(0); }));
}

TEST(Barrier, AFailingRankWakesTheOthers) {
  Barrier barrier(3, Seconds(1e6));
  ThreadPool(3).run([&](int rank) {
    if (rank == 2) return barrier.abort();
    EXPECT_TRUE(fails_with(ErrorKind::State, "another rank failed", [&] { barrier.arrive_and_wait(rank); }));
  });
}

/// Rank 0 of two processes. Rank 1 did `last_act`, but was frozen just before it raised the barrier's counter.
class BesideAFrozenRank {
 public:
  explicit BesideAFrozenRank(FunctionRef<void(Barrier&)> last_act) {
    Barrier frozen = open();
    last_act(frozen);
    std::fill_n(memory_.data(), sizeof(Counter), std::byte{0});
  }

  Barrier open() { return {2, Seconds(0.01), 0, memory_.data(), {}}; }

 private:
  SharedBlock memory_{Barrier::bytes_for(2)};
};

TEST(Barrier, ARankThatStopsWhileArrivingIsMissedAtTheNextBarrier) {
  BesideAFrozenRank group([](Barrier& frozen) { EXPECT_THROW(frozen.arrive_and_wait(1), Error); });
  Barrier barrier = group.open();
  barrier.arrive_and_wait(0);
  EXPECT_TRUE(fails_with(ErrorKind::Timeout, "rank 0 waited 0.01 s for rank 1", [&] { barrier.arrive_and_wait(0); }));
}

TEST(Barrier, ARankThatStopsWhileAbortingIsMissed) {
  BesideAFrozenRank group([](Barrier& frozen) { frozen.abort(); });
  Barrier barrier = group.open();
  EXPECT_TRUE(fails_with(ErrorKind::Timeout, "rank 0 waited 0.01 s for rank 1", [&] { barrier.arrive_and_wait(0); }));
}

class DescribedHost : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& name, const std::string& text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  const std::filesystem::path root = std::filesystem::path(testing::TempDir()) / str_cat("shardwise-host-", getpid());
};

TEST_F(DescribedHost, AnAncestorsQuotaAndLimitCount) {
  write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  write("proc/self/cgroup", "0::/pod/job\n");
  write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  EXPECT_GE(Host(root).cores(), Host().cores());
  EXPECT_EQ(Host(root).free_bytes(), 8000 * 1024);

  write("sys/fs/cgroup/pod/cpu.max", "150000 100000\n");
  write("sys/fs/cgroup/pod/memory.max", "5000\n");
  write("sys/fs/cgroup/pod/memory.current", "4000\n");
  write("sys/fs/cgroup/pod/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 1000\n");
  EXPECT_EQ(Host(root).cores(), 1);
  EXPECT_EQ(Host(root).free_bytes(), 4000);
}

TEST_F(DescribedHost, Version1Counts) {
  write("proc/self/cgroup", "3:cpuset:/\n2:cpu,cpuacct:/job\n1:memory:/job\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "7000\n");
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(Host(root).cores(), 1);
  EXPECT_EQ(Host(root).free_bytes(), 6000);
}

}  // namespace
}  // namespace shardwise
