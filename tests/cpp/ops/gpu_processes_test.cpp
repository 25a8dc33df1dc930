// GPU ranks as processes. Rank 0 starts this program again for each other rank, with the same test.

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <sstream>
#include <thread>

#include "core/host.hpp"
#include "cuda/open.hpp"
#include "exchange_chain.hpp"

namespace shardwise::op_tests {
namespace {

constexpr const char* kPlaceVariable = "SHARDWISE_TEST_PLACE";

class Processes {
 public:
  explicit Processes(int size) {
    constexpr Seconds kPatience{30};
    setenv("SHARDWISE_GPU_SPIN", "1", 1);  // NOLINT(concurrency-mt-unsafe): no rank is open.
    if (const auto place = environment(kPlaceVariable)) {
      int rank = 0;
      SharedBlock::Handle address;
      std::istringstream(*place) >> rank >> address.process >> address.descriptor >> address.token >> address.bytes;
      group = std::make_shared<ProcessGroup>(rank, size, kPatience, address);
    } else {
      group = std::make_shared<ProcessGroup>(size, kPatience);
      for (int rank = 1; rank < size; ++rank) start(rank);
    }
    group->barrier();
  }

  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;

  ~Processes() {
    group->close();
    for (const pid_t child : children_) {
      int status = -1;
      waitpid(child, &status, 0);
      EXPECT_TRUE(status == 0 || (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)) << "status " << status;
    }
  }

  std::shared_ptr<ProcessGroup> group;

 private:
  void start(int rank) {
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    const SharedBlock::Handle& address = group->address();
    std::string place = str_cat(kPlaceVariable, "=", rank, " ", address.process, " ", address.descriptor, " ",
                                address.token, " ", address.bytes);
    std::vector<char*> variables{place.data()};
    for (char** variable = environ; *variable != nullptr; ++variable) {
      if (!std::string_view(*variable).starts_with("GTEST_")) variables.push_back(*variable);
    }
    variables.push_back(nullptr);
    std::string words[] = {"/proc/self/exe", str_cat("--gtest_filter=", test.test_suite_name(), ".", test.name()),
                           "--gtest_brief=1"};
    char* arguments[] = {words[0].data(), words[1].data(), words[2].data(), nullptr};
    ASSERT_EQ(posix_spawn(&children_.emplace_back(), arguments[0], nullptr, nullptr, arguments, variables.data()), 0);
  }

  std::vector<pid_t> children_;
};

Target process_target(const Target& single, int ranks) {
  Target target = single;
  target.ranks = ranks;
  return target;
}

// Rank 1 begins only once rank 0 has queued its whole step, which any wait on the host would prevent.
GPU_PROCESSES_TEST(the_host_never_waits_inside_a_step) {
  const Processes processes(2);
  Ranks ranks(process_target(target, 2), processes.group);
  const ExchangeChain chain(ranks, 20);
  for (const bool captured : {false, true}) {
    chain.run(captured);  // Loads the kernels, and builds the graph.
    std::byte* const no_page = nullptr;
    if (processes.group->rank() == 1) processes.group->barrier();
    ranks[0].backend().start_step(ExchangeChain::batch(captured), {&no_page, 1}, [&](const Step&) { chain.issue(0); });
    if (processes.group->rank() == 0) processes.group->barrier();
    ranks[0].backend().finish_step();
    ranks[0].collective().check();
    EXPECT_EQ(chain.count_wrong(), 0);
  }
  processes.group->barrier();
}

// Each rank in turn closes first, second and last. One that is late still uses its peers' buffers.
GPU_PROCESSES_TEST(processes_close_in_any_order_or_are_killed) {
  constexpr int kRanks = 3;
  const Processes processes(kRanks);
  for (int first = 0; first <= kRanks; ++first) {
    Ranks ranks(process_target(target, kRanks), processes.group);
    const ExchangeChain chain(ranks, 6);
    chain.run(false);
    EXPECT_EQ(chain.count_wrong(), 0);
    processes.group->barrier();
    if (first == kRanks && processes.group->rank() == 1) raise(SIGKILL);
    if (first == kRanks) {
      EXPECT_THROW(chain.run(false), Error);
    } else if (const int place = (processes.group->rank() + kRanks - first) % kRanks; place > 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(place == 1 ? 50 : 600));  // Less and more than peers wait.
      EXPECT_EQ(chain.count_wrong(), 0);
    }
  }
}

}  // namespace
}  // namespace shardwise::op_tests
