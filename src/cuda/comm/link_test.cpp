#include "cuda/comm/link_test.hpp"

#include <algorithm>
#include <atomic>
#include <deque>
#include <utility>

#include "core/thread_pool.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kTestRounds = 6;  // So that every half of every buffer is written again.
constexpr int kTestRows = 4;
constexpr int kTestWidth = 512;
constexpr int kRoundValues = kTestRows * kTestWidth;
constexpr size_t kRoundBytes = sizeof(float) * kRoundValues;

/// Whole numbers, whose sums are exact.
float test_value(int rank, int index) { return static_cast<float>(derive_key(rank, index) % 4096); }

/// A rank's inputs for every round, and room for as many results.
class TestData {
 public:
  TestData(CudaBackend& backend, int rank)
      : backend_(backend), memory_(backend.allocate(3 * kTestRounds * kRoundBytes, Use::Workspace)) {
    std::vector<float> values(size_t{3} * kTestRounds * kRoundValues, -1);
    for (int index = 0; index < kTestRounds * kRoundValues; ++index) values[index] = test_value(rank, index);
    backend.upload(std::as_bytes(std::span(values)), memory_.data());
    backend.stream().synchronize();
  }

  Rows input(int round) const { return rows(round); }
  Rows result(int round) const { return rows(kTestRounds + round); }
  Rows spare(int round) const { return rows(2 * kTestRounds + round); }

  /// Whether the rounds from `first` on hold the sum of these ranks' inputs.
  bool holds_sum(Rows first, Range ranks) const {
    std::vector<float> found(size_t{kTestRounds} * kRoundValues);
    backend_.download(first.data, std::as_writable_bytes(std::span(found)));
    for (int index = 0; index < std::ssize(found); ++index) {
      for (int rank = ranks.begin; rank < ranks.end; ++rank) found[index] -= test_value(rank, index);
    }
    return std::ranges::count(found, 0.0F) == std::ssize(found);
  }

 private:
  Rows rows(int index) const {
    return dense_rows(memory_.data() + index * kRoundBytes, DType::Float32, kTestRows, kTestWidth);
  }

  CudaBackend& backend_;
  Buffer memory_;
};

/// Runs the stages of a test on this process's ranks, a thread each.
class Trial {
 public:
  explicit Trial(const Members& members) : members_(members), threads_(static_cast<int>(members.backends.size())) {
    members.process_group->agree([&] {
      for (CudaBackend* backend : members.backends) {
        backend->activate();
        data_.emplace_back(*backend, members.process_group->rank() + static_cast<int>(data_.size()));
      }
    });
    // Processes may be time-sliced.
    members.watchdog->set_patience(
        std::min(members.watchdog->timeout(), Seconds(members.process_group->is_alone() ? 0.2 : 5)));
  }

  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial() { members_.watchdog->set_patience(members_.watchdog->timeout()); }

  void on_all(FunctionRef<void(int index, const TestData& data)> work) {
    threads_.run([&](int index) {
      members_.backends[index]->activate();
      work(index, data_[index]);
    });
    members_.process_group->barrier();
  }

  bool passes(FunctionRef<bool(int index, const TestData& data)> is_right) {
    std::atomic<int> passed{1};
    on_all([&](int index, const TestData& data) { passed &= is_right(index, data) ? 1 : 0; });
    if (members_.watchdog->take_timeout()) passed = 0;
    return members_.process_group->all_reduce_min(passed.load()) == 1;
  }

 private:
  const Members& members_;
  ThreadPool threads_;
  std::deque<TestData> data_;
};

/// A rank that throws must end the waits of the others.
void run_or_abort(auto& link, FunctionRef<void()> work) {
  try {
    work();
  } catch (...) {
    link.abort();
    throw;
  }
}

void issue_rounds(GpuCollective& collective, const TestData& data) {
  for (int round = 0; round < kTestRounds; ++round) {
    const Partials mine = collective.partials(kTestRows);
    collective.backend().embed({}, {}, data.input(round), mine.first.rows(0, mine.count * kTestRows));  // A copy.
    collective.limit_one_shot(round % 2 * kTestRows);
    collective.all_reduce_add_norm(
        mine, {.residual = data.spare(round), .normed = data.result(round), .starts_residual = true});
    collective.broadcast(data.input(round).row<int32_t>(0), kRoundValues);
  }
}

}  // namespace

bool exchanges_work(const GpuCollectives& collectives, bool spins) {
  GpuGroup& group = collectives.front()->link().group();
  Trial trial(group);
  group.process_group->agree([&] {
    for (const auto& collective : collectives) {
      collective->backend().activate();
      collective->reserve({.rows = kTestRows, .hidden = kTestWidth});
    }
  });
  trial.on_all([&](int index, const TestData&) { collectives[index]->connect(); });

  group.spinning = spins ? Spinning::Always : Spinning::Never;
  trial.on_all([&](int index, const TestData& data) {
    run_or_abort(*collectives[index], [&] { issue_rounds(*collectives[index], data); });
  });
  const bool passed = trial.passes([&](int, const TestData& data) {
    return data.holds_sum(data.result(0), {0, group.plan.ranks()}) && data.holds_sum(data.input(0), {0, 1});
  });
  group.spinning = Spinning::Never;
  return passed;
}

bool shifts_work(const std::vector<std::unique_ptr<StageLink>>& links, const Members& members, int ranks_each) {
  Trial trial(members);
  const auto rank_of = [&](int index) { return members.process_group->rank() + index; };
  members.process_group->agree([&] {
    for (size_t index = 0; index < links.size(); ++index) {
      members.backends[index]->activate();
      links[index]->reserve(kRoundBytes);
    }
  });
  trial.on_all([&](int index, const TestData&) { links[index]->connect(); });
  trial.on_all([&](int index, const TestData& data) {
    const bool sends = rank_of(index) + ranks_each < std::ssize(members.gpu_ids);
    run_or_abort(*links[index], [&] {
      for (int round = 0; round < kTestRounds; ++round) {
        links[index]->shift({data.input(round).data, sends ? kRoundBytes : 0},
                            {data.result(round).data, rank_of(index) >= ranks_each ? kRoundBytes : 0});
      }
    });
  });
  return trial.passes([&](int index, const TestData& data) {
    const int sender = rank_of(index) - ranks_each;
    members.backends[index]->stream().synchronize();
    return sender < 0 || data.holds_sum(data.result(0), {sender, sender + 1});
  });
}

}  // namespace shardwise::cuda
