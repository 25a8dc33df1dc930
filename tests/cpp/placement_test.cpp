#include "cpu/placement.hpp"

#include <unistd.h>

#include <fstream>
#include <mutex>
#include <numeric>
#include <set>
#include <thread>

#include "core/host.hpp"
#include "cpu/backend.hpp"
#include "support.hpp"

namespace shardwise::cpu {
namespace {

using Sites = std::vector<Site>;

/// The nodes of a machine with these lists of CPUs, for a process that may use the first `allowed`.
Sites described(const std::vector<std::string>& lists, int allowed = 1024) {
  const auto root = std::filesystem::path(testing::TempDir()) / str_cat("shardwise-nodes-", getpid());
  const auto folder = root / "sys/devices/system/node";
  for (size_t node = 0; node < lists.size(); ++node) {
    std::filesystem::create_directories(folder / str_cat("node", node));
    std::ofstream(folder / str_cat("node", node) / "cpulist") << lists[node] << '\n';
  }
  std::ofstream(folder / "online") << "0-" << lists.size() - 1 << '\n';
  std::vector<int> cpus(allowed);
  std::iota(cpus.begin(), cpus.end(), 0);
  const Sites nodes = find_nodes(cpus, root);
  std::filesystem::remove_all(root);
  return nodes;
}

TEST(Placement, TwoSocketsWithHardwareThreads) {
  const Sites nodes = described({"0-1,4-5", "2-3,6-7"});
  const Site first{{0}, {0, 1, 4, 5}};
  const Site second{{1}, {2, 3, 6, 7}};
  EXPECT_EQ(place_ranks(nodes, 2, 2), (Sites{first, second}));
  EXPECT_EQ(place_ranks(nodes, 4, 1), (Sites{first, first, second, second}));
  for (const int ranks : {1, 3}) EXPECT_EQ(place_ranks(nodes, ranks, 1), Sites{});
}

TEST(Placement, FewerRanksThanNodesTakeNeighbours) {
  const Sites sites = place_ranks(described({"0,4", "1,5", "2,6", "3,7"}), 2, 4);
  EXPECT_EQ(sites, (Sites{{{0, 1}, {0, 4, 1, 5}}, {{2, 3}, {2, 6, 3, 7}}}));
  EXPECT_EQ(sites.back().describe(), "NUMA nodes 2, 3");
}

TEST(Placement, NodesWithoutAllowedCpusDoNotCount) {
  EXPECT_EQ(place_ranks(described({"0", "", "1", "2"}, 2), 2, 1), (Sites{{{0}, {0}}, {{2}, {1}}}));
  EXPECT_EQ(place_ranks(described({"0-3", "4-7"}, 4), 2, 2), Sites{});
  EXPECT_EQ(place_ranks(described({"0-3", "4-7"}, 5), 2, 2), Sites{});
  EXPECT_EQ(find_nodes({0, 1}, "/nonexistent"), Sites{});
}

TEST(Placement, EveryThreadThatTouchesWeightsIsOnTheRanksNode) {
  const std::vector<int> all = allowed_cpus();
  const Site site{{1}, {all.back()}};
  std::mutex mutex;
  std::set<std::vector<int>> masks;
  std::set<std::thread::id> threads;
  std::thread([&] {
    CpuBackend backend(3, site);
    backend.activate();
    constexpr int kSide = 1024;
    const Buffer weights = backend.allocate(sizeof(float) * kSide * kSide, Use::Weights);
    backend.pack(
        [&](int, StoredRows) {
          const std::scoped_lock lock(mutex);
          masks.insert(allowed_cpus());
          threads.insert(std::this_thread::get_id());
        },
        {weights.data(), DType::Float32, kSide, kSide});
  }).join();
  EXPECT_EQ(masks, std::set{site.cpus});
  EXPECT_EQ(threads.size(), 3);
  EXPECT_EQ(allowed_cpus(), all);
}

}  // namespace
}  // namespace shardwise::cpu
