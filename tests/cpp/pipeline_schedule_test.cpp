// The scheduler with several steps in flight, one for each pipeline stage.

#include <algorithm>
#include <deque>

#include "hash_model.hpp"
#include "support.hpp"

namespace shardwise {
namespace {

/// Drives a scheduler as EngineCore and Pipeline do, and notes what the last stage runs in each tick.
struct Ticks {
  struct InFlight {
    PlannedStep step;
    std::vector<Sampled> sampled;
    int next_stage = 0;
  };

  void tick() {
    last_stage_rows.push_back(0);
    for (InFlight& job : in_flight) {
      if (job.next_stage == stages) continue;
      if (++job.next_stage < stages) continue;
      last_stage_rows.back() = job.step.batch.size().rows;
      job.sampled = model.run(job.step.batch);
    }
  }

  void finish_oldest() {
    while (in_flight.front().next_stage < stages) tick();
    scheduler.commit(in_flight.front().step, {in_flight.front().sampled});
    in_flight.pop_front();
  }

  void advance() {
    PlannedStep step = scheduler.plan();
    ASSERT_TRUE(std::ranges::none_of(step.batch.rows, [](const BatchRow& row) { return row.token < 0; }));
    if (step.batch.rows.empty()) {
      if (!in_flight.empty()) finish_oldest();
    } else if (step.batch.size().rows > affordable_rows) {
      while (!in_flight.empty()) finish_oldest();
      scheduler.withdraw(step, nullptr);
    } else {
      in_flight.push_back({std::move(step)});
      tick();
      if (std::ranges::count(in_flight, stages, &InFlight::next_stage) == steps_in_flight) finish_oldest();
    }
  }

  void run() {
    for (int round = 0; !scheduler.idle() || !in_flight.empty(); ++round) {
      ASSERT_LT(round, 100'000) << "the scheduler makes no progress";
      advance();
    }
  }

  Scheduler& scheduler;
  int stages = 2;
  int steps_in_flight = 1;
  int affordable_rows = INT32_MAX;
  HashModel model{};
  std::deque<InFlight> in_flight;
  std::vector<int> last_stage_rows;
};

std::shared_ptr<Request> submit(Scheduler& scheduler, const ModelSpec& spec, RequestSpec wanted) {
  auto request = std::make_shared<Request>(std::move(wanted), spec);
  scheduler.add(request);
  return request;
}

TEST(PipelineSchedule, DecodingKeepsEveryStageBusyWithEvenSteps) {
  const ModelSpec spec = small_spec();
  constexpr int kTokens = 50;
  for (const int stages : {2, 3, 8}) {
    for (const int steps_in_flight : {1, 2}) {
      Scheduler scheduler(spec, cache_of(2048, 500), false, stages);
      for (int32_t index = 0; index < 5 * stages; ++index)
        submit(scheduler, spec, {.prompt = {index, 1}, .max_new_tokens = kTokens});
      Ticks ticks{.scheduler = scheduler, .stages = stages, .steps_in_flight = steps_in_flight};
      ticks.run();
      // The prompts take one step. Then the pipeline fills again, and never idles.
      std::vector<int> expected(2 * stages - 1, 0);
      expected[stages - 1] = 10 * stages;
      expected.resize(expected.size() + size_t{kTokens - 2} * stages, 5);
      ASSERT_GE(ticks.last_stage_rows.size(), expected.size());
      EXPECT_TRUE(std::ranges::equal(std::span(ticks.last_stage_rows).first(expected.size()), expected))
          << stages << " stages: " << testing::PrintToString(ticks.last_stage_rows);
      EXPECT_EQ(std::ranges::count(ticks.last_stage_rows, 0), 2 * (stages - 1));
    }
  }
}

TEST(PipelineSchedule, OnePromptKeepsEveryStageBusy) {
  ModelSpec spec = small_spec();
  spec.context = 16384;
  const auto rows_for = [&](int length, int stages) {
    Scheduler scheduler(spec, cache_of(2048, 500), false, stages);
    submit(scheduler, spec, {.prompt = std::vector<int32_t>(length), .max_new_tokens = 1});
    Ticks ticks{.scheduler = scheduler, .stages = stages, .steps_in_flight = 2};
    ticks.run();
    return ticks.last_stage_rows;
  };
  EXPECT_EQ(rows_for(2048, 2), (std::vector{0, 512, 512, 512, 512}));
  EXPECT_EQ(rows_for(300, 3), (std::vector{0, 0, 300}));
  const std::vector<int> rows = rows_for(16000, 2);
  EXPECT_EQ(std::ranges::count(rows, 0), 1);
  EXPECT_EQ(rows[1], 2048);
  EXPECT_EQ(rows.end()[-2], 512);
}

TEST(PipelineSchedule, ManyWaitingPromptsMakeWholeSteps) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(2048, 1000), false, 2);
  for (int32_t index = 0; index < 100; ++index)
    submit(scheduler, spec, {.prompt = std::vector(100, index), .max_new_tokens = 1});
  EXPECT_EQ(scheduler.plan().batch.rows.size(), 2048);
}

/// Prompts of two kinds of pieces, so that many begin alike.
RequestSpec drawn_request(auto& up_to) {
  RequestSpec wanted{.max_new_tokens = up_to(120), .end_tokens = {7}};
  for (int left = up_to(5); left > 0; --left) wanted.prompt.resize(wanted.prompt.size() + 48, up_to(2));
  wanted.prompt.resize(up_to(static_cast<int>(wanted.prompt.size())));
  return wanted;
}

TEST(PipelineSchedule, EveryRequestGetsItsOwnTokensUnderAnyPressure) {
  ModelSpec spec = small_spec();
  SchedulerStats total;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    auto up_to = draws_for(seed);
    const std::vector<int> windows = windows_for(seed);
    const int stages = 1 + up_to(4);
    const int step_tokens = up_to(200);
    RotarySpec& rotary = std::get<AttentionSpec>(spec.layers[0][0]).rotary;
    rotary.scaling = seed % 3 == 0 ? RotaryScaling::Switched : RotaryScaling::Fixed;
    rotary.threshold = 100;
    Scheduler scheduler(spec, cache_of(step_tokens, (5 + up_to(12)) * static_cast<int>(windows.size()), windows),
                        seed % 4 > 0, stages);
    Ticks ticks{.scheduler = scheduler,
                .stages = stages,
                .steps_in_flight = up_to(2),
                .affordable_rows = up_to(150),
                .model = HashModel(windows)};
    std::vector<std::shared_ptr<Request>> requests;
    for (int index = 0; index < 20; ++index) {
      requests.push_back(submit(scheduler, spec, drawn_request(up_to)));
      for (int left = up_to(6); left > 0; --left) ticks.advance();
      if (index % 5 == 2) requests[index - 2]->cancel();
      scheduler.drop(scheduler.cancelled());
    }
    ticks.run();
    for (size_t index = 0; index < requests.size(); ++index) {
      const Progress progress = requests[index]->take();
      std::vector<int32_t> expected = ticks.model.alone(requests[index]->spec());
      if (index % 5 == 0 && progress.finish == Finish::Cancelled) expected.resize(progress.tokens.size());
      EXPECT_EQ(progress.tokens, expected) << "seed " << seed;
    }
    EXPECT_EQ(scheduler.stats().pages_in_use, 0);
    total.preemptions += scheduler.stats().preemptions;
    total.prefix_hit_tokens += scheduler.stats().prefix_hit_tokens;
  }
  EXPECT_GT(total.preemptions, 60);
  EXPECT_GT(total.prefix_hit_tokens, 60 * kPageTokens);
}

}  // namespace
}  // namespace shardwise
