// The bits and the traffic of the CPU's collectives and stage links. ops/collective_test.cpp checks the arithmetic.

#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "cluster.hpp"
#include "cpu/comm/collective.hpp"
#include "cpu/comm/shared_memory.hpp"
#include "support.hpp"

namespace shardwise::comm_tests {
namespace {

using Floats = std::vector<float>;

/// Repeats with a prime period, so that no two rows are alike.
Floats noise(int seed, int count) {
  std::minstd_rand random(seed + 1);
  Floats values(count);
  constexpr int kPeriod = 1009;
  std::generate_n(values.begin(), std::min(count, kPeriod),
                  [&] { return std::uniform_real_distribution<float>(-3, 3)(random); });
  for (int i = kPeriod; i < count; i += kPeriod) std::copy_n(values.data(), std::min(kPeriod, count - i), &values[i]);
  return values;
}

bool same_bits(const Floats& a, const Floats& b) {
  return std::memcmp(a.data(), b.data(), sizeof(float) * a.size()) == 0;
}

/// Two all-reduces and a second norm, as a step has them, and what one rank with all partial sums makes of them.
class Reductions {
 public:
  Reductions(const CollectivePlan& plan, const CollectiveSize& size)
      : size_(size), weight_(noise(100, size.hidden)), scales_(noise(101, size.rows * size.terms)) {
    const int part = size.rows * size.terms * size.hidden;
    for (int rank = 0; rank < plan.ranks(); ++rank) partials_.push_back(noise(rank, plan.shares[rank].parts * part));
    std::vector<const float*> terms;
    terms.reserve(plan.slots.size());
    for (const SumSlot slot : plan.slots)
      terms.push_back(slot.rank < 0 ? nullptr : &partials_[slot.rank][size_t{1} * slot.part * part]);
    cpu::CpuBackend backend(1);
    for (const bool starts : {true, false}) backend.sum_and_normalize(terms, update(expected_, starts));
    backend.normalize(second_norm(expected_));
  }

  void all_reduce(Collective& collective) const {
    State state = blank();
    all_reduce(collective, update(state, true));
  }

  void expect_same_bits(Collective& collective) const {
    State state = blank();
    for (const bool starts : {true, false}) all_reduce(collective, update(state, starts));
    collective.normalize(second_norm(state));
    collective.all_gather_residual(rows_of(state.residual));
    EXPECT_TRUE(same_bits(state.normed, expected_.normed) && same_bits(state.residual, expected_.residual) &&
                same_bits(state.second, expected_.second))
        << collective.ranks() << " ranks, " << size_.rows << " rows, " << size_.terms << " terms, "
        << collective.transport().name;
  }

 private:
  struct State {
    Floats residual, normed, second;
  };

  State blank() const {
    const Floats poison(size_t{1} * size_.rows * size_.hidden, NAN);
    return {poison, poison, poison};
  }

  Rows rows_of(Floats& values) const { return dense_rows(values.data(), DType::Float32, size_.rows, size_.hidden); }

  ResidualUpdate update(State& state, bool starts) const {
    return {.residual = rows_of(state.residual),
            .normed = rows_of(state.normed),
            .norm = {.weight = std::as_bytes(std::span(weight_)).data(), .width = size_.hidden},
            .starts_residual = starts,
            .terms = size_.terms,
            .scales = scales_.data()};
  }

  ResidualUpdate second_norm(State& state) const {
    return {.residual = rows_of(state.residual),
            .normed = rows_of(state.second),
            .norm = {.weight = std::as_bytes(std::span(weight_)).data(),
                     .width = size_.hidden,
                     .replaces_residual = true,
                     .offset = 1}};
  }

  void all_reduce(Collective& collective, const ResidualUpdate& update) const {
    const Partials mine = collective.partials(size_.rows * size_.terms);
    std::ranges::copy(partials_[collective.rank()], mine.first.row<float>(0));
    collective.all_reduce_add_norm(mine, update);
  }

  CollectiveSize size_;
  Floats weight_;
  Floats scales_;
  std::vector<Floats> partials_;
  State expected_ = blank();
};

/// Counts the pieces of each exchange, and hands out copies, so that nothing else can be read.
class CountingTransport final : public cpu::Transport {
 public:
  CountingTransport(std::unique_ptr<Transport> inner, Traffic& traffic) : inner_(std::move(inner)), traffic_(traffic) {}

  int rank() const override { return inner_->rank(); }
  int ranks() const override { return inner_->ranks(); }
  bool spans_hosts() const override { return false; }
  void reserve(std::span<const size_t> outbox_bytes, size_t inbox_bytes) override {
    inner_->reserve(outbox_bytes, inbox_bytes);
  }
  void connect() override {}
  void abort() noexcept override {}
  std::span<std::byte> outbox() override { return inner_->outbox(); }
  std::byte* received(int from, int index) const override { return copies_.at({from, index}).get(); }

  void exchange(int count, Pieces pieces) override {
    inner_->exchange(count, pieces);
    for (int from = 0; from < ranks(); ++from) {
      for (int index = 0; index < count; ++index) {
        const size_t bytes = pieces(from, rank(), index).bytes;
        auto& copy = copies_[{from, index}] = std::make_unique_for_overwrite<std::byte[]>(bytes);
        std::copy_n(inner_->received(from, index), bytes, copy.get());
        if (from != rank()) traffic_[from][rank()] += bytes;
      }
    }
  }

 private:
  std::unique_ptr<Transport> inner_;
  Traffic& traffic_;
  std::map<std::pair<int, int>, std::unique_ptr<std::byte[]>> copies_;
};

Traffic traffic_in_shared_memory(const CollectivePlan& plan, const CollectiveSize& size) {
  const Reductions reductions(plan, size);
  Traffic traffic = no_traffic(plan.ranks());
  const auto peers = std::make_shared<cpu::HostPeers>(Range{0, plan.ranks()}, std::make_shared<ProcessGroup>(),
                                                      std::make_shared<cpu::ThreadBarriers>(), kTimeout);
  on_ranks(plan.ranks(), [&](int rank) {
    cpu::CpuBackend backend(1);
    auto inner = std::make_unique<cpu::SharedMemoryTransport>(peers, rank, backend);
    cpu::CpuCollective collective(plan, std::make_unique<CountingTransport>(std::move(inner), traffic), backend);
    collective.reserve(size);
    reductions.all_reduce(collective);
    peers->threads.arrive_and_wait(rank);  // Others may still read this rank's outbox.
  });
  return traffic;
}

std::string a_host_each(int ranks) { return std::string("abcdefgh").substr(0, ranks); }

Traffic traffic_across_hosts(const CollectivePlan& plan, const CollectiveSize& size) {
  const Reductions reductions(plan, size);
  Cluster cluster(a_host_each(plan.ranks()));
  const auto devices = cluster.open(plan, size);
  cluster.network().take_traffic();
  cluster.run([&](int rank) { reductions.all_reduce(*devices[rank].collective); });
  return cluster.network().take_traffic();
}

/// One-shot sends all partial sums. Two-shot sends those of the receiver's tokens, and the sender's normed rows.
Traffic traffic_by_formula(const CollectivePlan& plan, const CollectiveSize& size, bool two_shot) {
  Traffic traffic = no_traffic(plan.ranks());
  const auto owned = [&](int rank) { return owned_rows(size.rows, plan.ranks(), rank).size(); };
  for (int from = 0; from < plan.ranks(); ++from) {
    const int rows_each = plan.shares[from].parts * size.terms;
    for (int to = 0; to < plan.ranks(); ++to) {
      const int rows = two_shot ? rows_each * owned(to) + owned(from) : rows_each * size.rows;
      traffic[from][to] = from == to ? 0 : sizeof(float) * rows * size.hidden;
    }
  }
  return traffic;
}

// Four rows of this width are the most that one-shot takes, so two-shot starts with fewer rows than some have ranks.
constexpr int kHidden = 8192;
constexpr int kOneShotRows = 4;

TEST(CpuAllReduce, HasTheSameBitsOnBothSidesOfTheThreshold) {
  for (int ranks = 2; ranks <= 8; ++ranks) {
    const CollectivePlan plan = plan_for(ranks);
    const int terms = 1 + (ranks + 1) % 2;
    for (const std::string& layout : {std::string(ranks, ranks % 3 == 0 ? 'a' : '.'), a_host_each(ranks)}) {
      Cluster cluster(layout);
      const auto devices = cluster.open(plan, {.rows = kOneShotRows + 1, .hidden = kHidden, .terms = terms});
      for (const int rows : {kOneShotRows + 1, kOneShotRows}) {
        const Reductions reductions(plan, {.rows = rows, .hidden = kHidden, .terms = terms});
        cluster.run([&](int rank) { reductions.expect_same_bits(*devices[rank].collective); });
      }
    }
  }
}

TEST(CpuAllReduce, SendsEachPairTheBytesOfTheFormula) {
  for (const auto& [ranks, terms] : {std::pair{2, 1}, {2, 3}, {3, 2}, {4, 1}, {7, 1}, {8, 1}}) {
    const CollectivePlan plan = plan_for(ranks);
    for (const int rows : {kOneShotRows, kOneShotRows + 1}) {
      SCOPED_TRACE(str_cat(ranks, " ranks, ", rows, " rows, ", terms, " terms"));
      const CollectiveSize size{.rows = rows, .hidden = kHidden, .terms = terms};
      const Traffic expected = traffic_by_formula(plan, size, rows > kOneShotRows);
      EXPECT_EQ(traffic_in_shared_memory(plan, size), expected);
      EXPECT_EQ(traffic_across_hosts(plan, size), expected);
    }
  }
}

TEST(CpuAllReduce, ARankSendsLessThanTwiceTheResidual) {
  constexpr CollectiveSize kSize{.rows = 8, .hidden = kHidden};
  constexpr size_t kResidualBytes = sizeof(float) * kSize.rows * kSize.hidden;
  for (const int ranks : {2, 4, 8}) {
    for (const auto measure : {traffic_in_shared_memory, traffic_across_hosts}) {
      for (const std::vector<size_t>& sent : measure(plan_for(ranks), kSize))
        EXPECT_EQ(std::reduce(sent.begin(), sent.end()), 2 * kResidualBytes * (ranks - 1) / ranks);
    }
  }
}

TEST(CpuCollective, RefusesMoreThanWasReserved) {
  Cluster cluster("....");
  const auto devices = cluster.open(plan_for(2), {.rows = 2, .hidden = 16}, 32);
  EXPECT_TRUE(fails_with(ErrorKind::State, "cannot send 192 bytes", [&] { devices[0].collective->partials(3); }));
  EXPECT_TRUE(fails_with(ErrorKind::State, "48 bytes", [&] { devices[0].stage_link->shift(pattern(0, 48), {}); }));
}

TEST(CpuStageLink, PassesEachRanksBytesToTheSameRankOfTheNextStage) {
  constexpr size_t kMost = 4096;
  for (const auto& [layout, ranks] :
       {std::pair{"......", 2}, {"aaaaaa", 2}, {"aabcdd", 2}, {"...", 1}, {"aaa", 1}, {"aab", 1}}) {
    Cluster cluster(layout);
    const auto devices = cluster.open(plan_for(ranks), {.rows = 1, .hidden = 16}, kMost);
    const auto message = [&, each = ranks](int rank, int tick) {
      const bool sends = rank >= 0 && rank + each < cluster.size();
      return pattern(10 * tick + rank, sends ? kMost / 2 * ((tick + rank) % 3) : 0);
    };
    cluster.run([&, each = ranks](int rank) {
      EXPECT_EQ(devices[rank].collective->rank(), rank % each);
      for (int tick = 0; tick < 7; ++tick) {
        std::vector<std::byte> received(message(rank - each, tick).size());
        devices[rank].stage_link->shift(message(rank, tick), received);
        EXPECT_TRUE(received == message(rank - each, tick)) << "rank " << rank << ", tick " << tick;
      }
    });
  }
}

TEST(CpuStageLink, SendsNothingButItsMessagesAcrossHosts) {
  Cluster cluster("aabb");
  const auto devices = cluster.open(plan_for(2), {.rows = 1, .hidden = 16}, 64);
  EXPECT_EQ(devices[3].collective->transport().name, "shared memory");
  cluster.network().take_traffic();
  cluster.run([&](int rank) {
    std::vector<std::byte> received(rank < 2 ? 0 : 48);
    devices[rank].stage_link->shift(pattern(rank, rank < 2 ? 48 : 0), received);
  });
  EXPECT_EQ(cluster.network().take_traffic(), (Traffic{{0, 0, 48, 0}, {0, 0, 0, 48}, {0, 0, 0, 0}, {0, 0, 0, 0}}));
}

TEST(CpuStageLink, AFailingThreadEndsTheWaitsOfEveryStage) {
  Cluster cluster("....");
  const auto devices = cluster.open(plan_for(2), {.rows = 1, .hidden = 16}, 16);
  cluster.run([&](int rank) {
    if (rank == 0) return devices[0].collective->abort();
    int32_t word = 0;
    EXPECT_TRUE(fails_with(ErrorKind::State, kAnotherRankFailed, [&] {
      if (rank == 3) return devices[rank].collective->broadcast(&word, 1);
      devices[rank].stage_link->shift({}, {});
    }));
  });
}

TEST(CpuDevices, NeedAProcessForEachRank) {
  Cluster cluster("aaa");
  EXPECT_TRUE(fails_with(ErrorKind::Config, "need 4 processes, not 3",
                         [&] { cpu::open_devices(plan_for(2), {.process_group = cluster.group(0), .stages = 2}); }));
}

}  // namespace
}  // namespace shardwise::comm_tests
