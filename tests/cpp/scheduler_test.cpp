#include "runtime/scheduler.hpp"

#include <deque>
#include <map>

#include "support.hpp"

namespace shardwise {
namespace {

int32_t next_token(const std::vector<int32_t>& history) {
  uint64_t key = 0;
  for (const int32_t token : history) key = derive_key(key, token);
  return static_cast<int32_t>(key % 131);
}

/// A model whose next token is a hash of the tokens that it finds in the sequence's pages.
class HashModel {
 public:
  std::vector<Sampled> run(const Batch& batch) {
    const auto slot = [&](const BatchRow& row, int position) -> int32_t& {
      return cache_[{batch.pages.at(row.page_table + position / kPageTokens), position % kPageTokens}];
    };
    for (const BatchRow& row : batch.rows)
      slot(row, row.position) = row.token < 0 ? last_.at(~row.token).token : row.token;
    last_.clear();
    for (const Output& output : batch.outputs) {
      const BatchRow& row = batch.rows[output.row];
      std::vector<int32_t> history(row.position + 1);
      for (int position = 0; position <= row.position; ++position) history[position] = slot(row, position);
      last_.push_back({.token = next_token(history)});
    }
    return last_;
  }

 private:
  std::map<std::pair<int, int>, int32_t> cache_;
  std::vector<Sampled> last_;
};

/// Runs until idle, withdrawing the steps that have more than `affordable_rows`.
void drain(Scheduler& scheduler, int step_rows, size_t steps_in_flight, int affordable_rows = INT32_MAX) {
  HashModel model;
  std::deque<std::pair<PlannedStep, std::vector<Sampled>>> in_flight;
  for (int round = 0; !scheduler.idle(); ++round) {
    ASSERT_LT(round, 100'000) << "the scheduler makes no progress";
    PlannedStep step = scheduler.plan();
    ASSERT_LE(step.batch.size().rows, step_rows);
    const bool too_large = step.batch.size().rows > affordable_rows;
    const bool runs = !step.batch.rows.empty() && !too_large;
    if (runs) in_flight.emplace_back(step, model.run(step.batch));
    const size_t keep = runs ? steps_in_flight - 1 : 0;
    for (; in_flight.size() > keep; in_flight.pop_front()) scheduler.commit(in_flight[0].first, {in_flight[0].second});
    if (too_large) scheduler.withdraw(step, nullptr);
  }
}

std::vector<int32_t> alone(const RequestSpec& spec) {
  std::vector<int32_t> history = spec.prompt;
  for (int count = 0; count < *spec.max_new_tokens; ++count) {
    history.push_back(next_token(history));
    if (history.back() == spec.end_tokens.front()) break;
  }
  return {history.begin() + std::ssize(spec.prompt), history.end()};
}

TEST(Scheduler, EveryRequestGetsItsOwnTokensUnderAnyPressure) {
  const ModelSpec spec = small_spec();
  for (uint64_t seed = 0; seed < 40; ++seed) {
    auto up_to = [&, draw = 0](int limit) mutable { return 1 + static_cast<int>(derive_key(seed, draw++) % limit); };
    const int step_rows = up_to(100);
    Scheduler scheduler(spec, step_rows, PagePool(3 + up_to(12), 2, [](int) { return true; }));
    std::vector<std::shared_ptr<Request>> requests;
    for (int index = 0; index < 12; ++index) {
      RequestSpec request{
          .prompt = std::vector<int32_t>(up_to(130), index), .max_new_tokens = up_to(120), .end_tokens = {7}};
      scheduler.add(requests.emplace_back(std::make_shared<Request>(std::move(request), spec)));
    }
    drain(scheduler, step_rows, 1 + seed % 2, up_to(150));
    for (const auto& request : requests) EXPECT_EQ(request->take().tokens, alone(request->spec())) << "seed " << seed;
    EXPECT_EQ(scheduler.pages().in_use(), 0);
  }
}

TEST(Scheduler, ACancelledRequestRunsNoFurtherStep) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, 16, PagePool(8, 8, [](int) { return true; }));
  const auto request = std::make_shared<Request>(RequestSpec{.prompt = std::vector<int32_t>(100)}, spec);
  scheduler.add(request);
  EXPECT_EQ(scheduler.plan().batch.rows.size(), 16);
  request->cancel();
  scheduler.drop(scheduler.cancelled());
  EXPECT_TRUE(scheduler.plan().batch.rows.empty());
  EXPECT_EQ(request->take().finish, Finish::Cancelled);
  EXPECT_EQ(scheduler.pages().in_use(), 0);
}

TEST(Scheduler, ACacheThatCannotGrowFailsOnlyWhatDoesNotFit) {
  const ModelSpec spec = small_spec();
  int pages = 0;
  const auto grow = [&](int count) {
    const bool fits = pages + count <= 3;
    pages += fits ? count : 0;
    return fits;
  };
  Scheduler scheduler(spec, 64, PagePool(100, 100, grow));
  const auto add = [&](int length) {
    auto request = std::make_shared<Request>(
        RequestSpec{.prompt = std::vector<int32_t>(length), .max_new_tokens = 2, .end_tokens = {7}}, spec);
    scheduler.add(request);
    return request;
  };
  const auto before = add(100);
  const auto large = add(200);
  const auto after = add(150);
  drain(scheduler, 64, 2);
  EXPECT_TRUE(fails_with(ErrorKind::OutOfMemory, "200 tokens: the device has no memory", [&] { large->take(); }));
  for (const auto& request : {before, after}) EXPECT_EQ(request->take().tokens, alone(request->spec()));
}

}  // namespace
}  // namespace shardwise
