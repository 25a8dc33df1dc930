// The CPU's exchanges in a random order, with random delays and poisoned buffers, for ThreadSanitizer to watch.

#include <cstring>
#include <random>

#include "../cluster.hpp"

namespace shardwise::comm_tests {
namespace {

constexpr int kWidth = 64;
constexpr int kVocabulary = 20'000;  // So that two rows of logits take two exchanges.
constexpr CollectiveSize kReserved{.rows = 515, .hidden = kWidth, .outputs = 3, .whole_rows = 3};  // Two-shot.
constexpr size_t kLinkBytes = sizeof(float) * kWidth * 3;

/// One rank's part. All draw the same calls. Values are small integers, so every sum is exact.
class Stress {
 public:
  Stress(const CollectivePlan& plan, const RankDevice& device, int model_rank, int model_ranks)
      : plan_(plan),
        collective_(*device.collective),
        link_(device.stage_link.get()),
        model_rank_(model_rank),
        model_ranks_(model_ranks),
        rank_(collective_.rank()),
        calls_(1 + model_rank - rank_),
        delays_(100 + model_rank) {}

  /// Returns the number of wrong values.
  int run(int calls) {
    for (call_ = 0; call_ < calls; ++call_) {
      if (delays_() % 16 == 0) std::this_thread::yield();
      if (delays_() % 512 == 0) std::this_thread::sleep_for(std::chrono::microseconds(delays_() % 500));
      const int rows = 1 + static_cast<int>(calls_() % 3);
      const Partials next = collective_.partials(rows);
      std::memset(next.first.data, 0xff, plan_.shares[rank_].partials_bytes(rows, kWidth));
      if (link_ != nullptr && call_ % 4 == 0) shift();
      call_one(rows);
    }
    return wrong_;
  }

 private:
  void call_one(int rows) {
    const auto draw = calls_() % 1024;
    if (draw < 4) return all_reduce(kReserved.rows);
    if (draw < 8) return gather_logits(rows);
    if (draw < 200) return gather(rows);
    if (draw < 400) return broadcast(rows);
    all_reduce(rows);
  }

  float value(int source, int row) const { return static_cast<float>((call_ % 1000 + 1) * (source + 1) + row); }

  static Rows poisoned(std::vector<float>& memory, int rows, int width = kWidth) {
    memory.resize(std::max<size_t>(memory.size(), size_t{1} * rows * width));
    std::memset(memory.data(), 0xff, sizeof(float) * rows * width);
    return dense_rows(memory.data(), DType::Float32, rows, width);
  }

  // The first and the last column stand for a row, since the sanitizer makes each access slow.
  Rows fill(Rows rows, int source) const {
    for (int row = 0; row < rows.count; ++row)
      rows.row<float>(row)[0] = rows.row<float>(row)[rows.width - 1] = value(source, row);
    return rows;
  }

  void expect_sum(Rows rows, Range sources) {
    for (int row = 0; row < rows.count; ++row) {
      float sum = 0;
      for (int source = sources.begin; source < sources.end; ++source) sum += value(source, row);
      wrong_ += rows.row<float>(row)[0] == sum && rows.row<float>(row)[rows.width - 1] == sum ? 0 : 1;
    }
  }

  void all_reduce(int rows) {
    const Partials mine = collective_.partials(rows);
    int source = 0;
    for (int other = 0; other < plan_.ranks(); ++other) {
      for (int part = 0; part < plan_.shares[other].parts; ++part, ++source) {
        if (other == rank_) fill(mine.part(part), source);
      }
    }
    const ResidualUpdate update{
        .residual = poisoned(first_, rows), .normed = poisoned(second_, rows), .starts_residual = true};
    collective_.all_reduce_add_norm(mine, update);
    expect_sum(update.normed, {0, source});
    if (calls_() % 4 != 0) return;
    collective_.all_gather_residual(update.residual);
    expect_sum(update.residual, {0, source});
  }

  void gather(int rows) {
    const Rows all = poisoned(second_, rows * plan_.ranks());
    collective_.gather(fill(poisoned(first_, rows), rank_), all);
    for (int other = 1; rank_ == 0 && other < plan_.ranks(); ++other)
      expect_sum(all.rows(other * rows, rows), {other, other + 1});
  }

  void gather_logits(int rows) {
    const Rows logits = poisoned(first_, rows, kVocabulary);
    fill(logits.columns(0, plan_.shares[rank_].vocabulary.size()), rank_);
    collective_.gather_logits(logits);
    for (int other = 0; rank_ == 0 && other < plan_.ranks(); ++other) {
      const Range columns = plan_.shares[other].vocabulary;
      expect_sum(logits.columns(columns.begin, columns.size()), {other, other + 1});
    }
  }

  void broadcast(int rows) {
    const Rows words = fill(poisoned(first_, rows), rank_);
    collective_.broadcast(words.row<int32_t>(0), rows * kWidth);
    expect_sum(words, {0, 1});
  }

  void shift() {
    const int before = model_rank_ - plan_.ranks();
    const int rows = 1 + call_ % 3;
    const Rows sent = fill(poisoned(first_, model_rank_ + plan_.ranks() < model_ranks_ ? rows : 0), model_rank_);
    const Rows received = poisoned(second_, before >= 0 ? rows : 0);
    link_->shift({sent.data, sizeof(float) * kWidth * sent.count},
                 {received.data, sizeof(float) * kWidth * received.count});
    expect_sum(received, {before, before + 1});
  }

  const CollectivePlan& plan_;
  Collective& collective_;
  StageLink* link_;
  int model_rank_;
  int model_ranks_;
  int rank_;
  std::minstd_rand calls_;
  std::minstd_rand delays_;
  std::vector<float> first_ = std::vector<float>(1);
  std::vector<float> second_ = std::vector<float>(1);
  int call_ = 0;
  int wrong_ = 0;
};

void expect_no_wrong_value(const char* layout, int stage_ranks, int calls) {
  Cluster cluster(layout);
  const CollectivePlan plan = plan_for(stage_ranks, kVocabulary);
  const auto devices = cluster.open(plan, kReserved, kLinkBytes);
  cluster.run([&](int rank) { EXPECT_EQ(Stress(plan, devices[rank], rank, cluster.size()).run(calls), 0) << layout; });
}

TEST(Exchanges, BetweenThreadsGiveNoWrongValue) { expect_no_wrong_value("...", 3, 100'000); }
TEST(Exchanges, BetweenProcessesGiveNoWrongValue) { expect_no_wrong_value("aaa", 3, 5000); }
TEST(Exchanges, BetweenHostsGiveNoWrongValue) { expect_no_wrong_value("abc", 3, 2000); }

TEST(Exchanges, OfAPipelineGiveNoWrongValue) {
  for (const char* layout : {"......", "aaaaaa", "aabcdd"}) expect_no_wrong_value(layout, 2, 1000);
}

}  // namespace
}  // namespace shardwise::comm_tests
