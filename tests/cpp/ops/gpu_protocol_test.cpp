// What GPU ranks on one host move, and how they fare with delays and faults. The sums are in collective_test.cpp.

#include <chrono>

#include "cuda/comm/probes.hpp"
#include "exchange_chain.hpp"

namespace shardwise::op_tests {
namespace {

/// The type does not change the protocol, so one is enough.
bool is_plain(const Target& target) { return target.on_gpu && target.ranks > 1 && target.dtype == DType::Float32; }

cuda::Probed& probed(Device& device) { return dynamic_cast<cuda::Probed&>(device.collective()); }

int one_shot_limit(Ranks& ranks, int hidden) {
  return cuda::one_shot_rows(ranks[0].target().medium(), ranks.size(), {.hidden = hidden});
}

/// The bytes of one all-reduce that `rank` moves to or from the symmetric buffer of `other`.
size_t expected_traffic(Ranks& ranks, int rows, int hidden, int rank, int other) {
  const bool through_host = ranks[0].target().through_host;
  const auto partials = [&](int owner, int tokens) {
    return ranks.plan().shares[owner].partials_bytes(tokens, hidden);
  };
  const auto owned = [&](int owner) { return owned_rows(rows, ranks.size(), owner).size(); };
  const size_t normed = size_of(ranks[0].activations()) * hidden * owned(other);
  if (other == rank && !through_host) return 0;
  if (rows <= one_shot_limit(ranks, hidden)) return 2 * partials(through_host ? other : rank, rows);
  return partials(other, other == rank ? rows - owned(rank) : owned(rank)) + normed;
}

COLLECTIVE_TEST_IF(the_bytes_that_kernels_move_are_those_of_the_formulas, target.on_gpu&& target.ranks > 1) {
  constexpr int kHidden = 1024;
  for (const int rows : {1, one_shot_limit(ranks, kHidden) + 1, 840}) {
    const auto scopes = ranks.scopes();
    ranks.reserve(rows, kHidden);
    std::vector<unsigned long long*> counts;
    std::vector<ResidualUpdate> updates;
    for (int rank = 0; rank < ranks.size(); ++rank) {
      counts.push_back(ranks[rank].array(std::vector<unsigned long long>(ranks.size())));
      probed(ranks[rank]).attach({.traffic = counts.back()});
      updates.push_back({.residual = ranks[rank].output(DType::Float32, rows, kHidden, 0),
                         .normed = ranks[rank].output(ranks[rank].activations(), rows, kHidden, 0)});
    }
    constexpr int kPasses = 3;  // Few rows are a graph from the first or the second.
    Batch batch = make_batch(std::vector<op_tests::Run>(rows, {.positions = {0, 1}}));
    for (int pass = 0; pass < kPasses; ++pass, batch = make_decode_batch(rows)) {
      ranks.run(batch, [&](int rank, const Step&) {
        ranks[rank].collective().all_reduce_add_norm(ranks[rank].collective().partials(rows), updates[rank]);
      });
    }
    for (int rank = 0; rank < ranks.size(); ++rank) {
      probed(ranks[rank]).attach({});
      const std::vector<unsigned long long> found = ranks[rank].read(counts[rank], ranks.size());
      size_t total = 0;
      for (int other = 0; other < ranks.size(); total += found[other++] / kPasses) {
        EXPECT_EQ(found[other], kPasses * expected_traffic(ranks, rows, kHidden, rank, other))
            << rows << " rows, rank " << rank << " and the buffer of " << other;
      }
      const Target& target = ranks[0].target();
      const bool has_one_part_each =
          std::ranges::max(ranks.plan().shares, {}, &CollectivePlan::Share::parts).parts == 1;
      if (rows < 840 || target.through_host || target.dtype == DType::Float32 || !has_one_part_each) continue;
      EXPECT_LT(2 * total, 3 * sizeof(float) * rows * kHidden);
    }
  }
}

COLLECTIVE_TEST_IF(random_delays_and_poisoned_buffers_give_no_wrong_sum, is_plain(target)) {
  constexpr int kEachStep = 500;
  const int steps = (ranks.size() == 4 ? 100'000 : 10'000) / kEachStep;
  for (int rank = 0; rank < ranks.size(); ++rank) probed(ranks[rank]).attach({.max_delay_cycles = 40'000});
  const ExchangeChain chain(ranks, kEachStep);
  for (int step = 0; step < steps && !testing::Test::HasFailure(); ++step) {
    chain.run(step % 16 != 0);
    EXPECT_EQ(chain.count_wrong(), 0) << "in step " << step;
  }
  for (int rank = 0; rank < ranks.size(); ++rank) probed(ranks[rank]).attach({});
}

// The others' kernels would spin until the timeout, whose error is another.
COLLECTIVE_TEST_IF(a_fault_of_one_rank_ends_the_waits_of_the_others, is_plain(target) && target.ranks <= 3) {
  for (const int victim : {0, ranks.size() - 1}) {
    Ranks doomed(ranks[0].target());
    const ExchangeChain chain(doomed, 65);
    chain.run(true);
    probed(doomed[victim]).inject_fault();
    const auto start = std::chrono::steady_clock::now();
    std::atomic<int> named{0};
    doomed.on_all([&](int rank) {
      try {
        doomed[rank].backend().activate();
        doomed[rank].run(ExchangeChain::batch(true), [&](const Step&) { chain.issue(rank); });
        if (rank != victim) doomed[rank].collective().check();
      } catch (const Error& error) {
        const bool names = std::string(error.what()).find(str_cat("the step of rank ", victim)) != std::string::npos;
        named += rank != victim && names ? 1 : 0;
      }
    });
    EXPECT_EQ(named, doomed.size() - 1);
    EXPECT_GT(chain.count_wrong(), 0);  // Reading waits for the kernels.
    testing::Test::RecordProperty(str_cat("ms_after_fault_of_", victim),
                                  static_cast<int>(Seconds(std::chrono::steady_clock::now() - start).count() * 1000));
  }
}

}  // namespace
}  // namespace shardwise::op_tests
