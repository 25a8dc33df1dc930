#include <deque>
#include <map>

#include "hash_model.hpp"
#include "support.hpp"

namespace shardwise {
namespace {

constexpr int kFewTokens = 3;  // So that lookup is often right.

// Llama-3 8B in 16 bits, and EAGLE-3 heads for it.
constexpr Work kLlamaWork{.bytes = 15e9, .weights = 7.5e9, .cache_bytes = 131072, .blocks = 64};
constexpr DraftWork kEagleWork{.each = {.bytes = 750e6, .weights = 375e6, .blocks = 2}};

DraftPolicy gpu_policy(const Work& model = kLlamaWork, const DraftWork& drafter = {}) {
  return {model,
          drafter,
          0,
          {.weight_row = 0.01F, .cache_row = 0.15F, .block = 15e6F, .checking = 4e6F, .host_wait = 250e6F},
          1};
}

/// Stands in for a drafter. It knows the answers, and gives a wrong token now and then. Its cache holds the tokens that
/// its passes have run.
class Oracle {
 public:
  Oracle(const DraftSpec& spec, int groups) : spec_(spec), groups_(groups) {}

  std::map<uint64_t, std::vector<int32_t>> texts;  // By seed.

  void run(const Batch& batch, HashModel& model, std::vector<Sampled>& sampled) {
    const Drafting& drafting = batch.drafting;
    for (const auto& [from, to] : batch.page_copies) cache_.at(to) = cache_.at(from);
    Step step{describe(batch), model.rows.data()};
    step.outputs = batch.outputs.data();
    step.slots = model.slots.data();
    for (int slot = 0; slot < step.output_count; ++slot) step.slots[slot].position = -1;  // See backend/drafting.hpp.
    for (int index = 0; index < drafting.acceptance.sequences; ++index)
      drafting.acceptance.settle(step, index, drafting.checked.at(index), true);
    for (const DraftPass& pass : drafting.passes) {
      std::vector<BatchRow> rows;
      for (const DraftRow& planned : std::span(drafting.rows).subspan(pass.first_row, pass.shape.row_count)) {
        const BatchRow& row = rows.emplace_back(planned.placed(step));
        for (int group = 0; group < groups_; ++group) held(batch, row, row.position, group) = row.token;
      }
      Step own{pass.shape, rows.data()};
      own.slots = step.slots;
      for (int index = 0; index < own.output_count; ++index)
        draft(batch, own, drafting.outputs.at(pass.first_output + index), index, sampled);
    }
    for (size_t slot = 0; slot < batch.outputs.size(); ++slot)
      step.slots[slot].position = step.sampled_position(batch.outputs[slot]);
  }

 private:
  int32_t& held(const Batch& batch, const BatchRow& row, int position, int group) {
    return cache_.at(
        batch.pages.at((row.page_table + position / kPageTokens) * groups_ + group))[position % kPageTokens];
  }

  void draft(const Batch& batch, const Step& pass, const Output& output, int index, std::vector<Sampled>& sampled) {
    const std::vector<int32_t>& text = texts.at(output.seed);
    const BatchRow& row = pass.rows[output.row];
    const int position = pass.sampled_position(output);
    for (int at = 0; spec_.kind == DraftKind::Model && pass.unsettled == 0 && at < position; ++at)
      ASSERT_EQ(held(batch, row, at, 0), at < std::ssize(text) ? text[at] : held(batch, row, at, 0)) << "at " << at;
    const bool is_right = position < std::ssize(text) && derive_key(output.seed, position) % 5 != 0;
    pass.record(index, {is_right ? text[position] : kFewTokens}, position, sampled.data());
  }

  const DraftSpec& spec_;
  int groups_;
  std::vector<std::array<int32_t, kPageTokens>> cache_{1024};
};

/// As EngineCore::serve, withdrawing the steps that have more than `affordable_rows`.
void serve(Scheduler& scheduler, HashModel& model, Oracle& oracle, size_t steps_in_flight, int affordable_rows) {
  std::deque<std::pair<PlannedStep, std::vector<Sampled>>> in_flight;
  const auto finish_down_to = [&](size_t kept) {
    for (; in_flight.size() > kept; in_flight.pop_front()) scheduler.commit(in_flight[0].first, {in_flight[0].second});
  };
  for (int round = 0; !scheduler.idle(); ++round) {
    ASSERT_LT(round, 100'000) << "the scheduler makes no progress";
    const PlannedStep step = scheduler.plan();
    const bool too_large = step.batch.size().rows > affordable_rows;
    if (step.batch.rows.empty() || too_large) {
      finish_down_to(0);
      if (too_large) scheduler.withdraw(step, nullptr);
      continue;
    }
    oracle.run(step.batch, model, in_flight.emplace_back(step, model.run(step.batch)).second);
    finish_down_to(steps_in_flight - 1);
    if (scheduler.needs_results()) finish_down_to(0);
  }
}

Speculation speculation_for(uint64_t seed, const ModelSpec& spec) {
  const std::vector<DraftSpec> drafters{
      {.kind = DraftKind::Model, .model = spec},
      {.kind = DraftKind::Eagle, .model = spec},
      {.kind = DraftKind::Block, .model = spec, .block = 16},
      {.kind = DraftKind::Block, .model = spec, .block = 5, .anchor_drafts = true, .markov_rank = 16}};
  const size_t kind = seed % (drafters.size() + 1);
  return kind < drafters.size() ? Speculation{.drafter = drafters[kind]} : Speculation{.lookup = true};
}

/// Returns the scheduler's counts.
SchedulerStats check_random_load(uint64_t seed) {
  auto up_to = draws_for(seed);
  const int state_pages = up_to(3) - 1;
  ModelSpec spec = small_spec();
  if (state_pages > 0) spec.layers.push_back({ShortConvSpec{}});
  Speculation speculation = speculation_for(seed, spec);
  speculation.fixed_drafts = up_to(2) == 1 ? 0 : up_to(kMaxDrafts);
  const DraftSpec drafter = speculation.drafter.value_or(DraftSpec{});
  std::vector<int> windows = windows_for(up_to(5));
  if (drafter.kind == DraftKind::Model) windows.assign(windows.size(), 0);  // Its cache has no windows.
  const int pages = (7 + up_to(20)) * static_cast<int>(windows.size()) + state_pages * up_to(4);
  Scheduler scheduler(
      spec, cache_of(up_to(200), pages, windows, 2, state_pages, Speculator::kReach), up_to(4) > 1, 1,
      Speculator(spec, speculation, gpu_policy(kLlamaWork, speculation.lookup ? DraftWork{} : kEagleWork)));
  HashModel model(windows, state_pages, kFewTokens);
  Oracle oracle(drafter, static_cast<int>(windows.size()));
  std::vector<std::shared_ptr<Request>> requests;
  for (uint64_t index = 0; index < 10; ++index) {
    RequestSpec request{.max_new_tokens = up_to(120), .end_tokens = {up_to(4) == 1 ? 0 : 7}, .seed = index};
    for (int left = up_to(4); left > 0; --left) request.prompt.resize(request.prompt.size() + kPageTokens, up_to(2));
    if (up_to(3) > 1) request.prompt.resize(up_to(static_cast<int>(request.prompt.size())));
    if (up_to(8) == 1) request.sampling.repetition_penalty = 2;  // The model ignores it, but the scheduler must wait.
    scheduler.add(requests.emplace_back(std::make_shared<Request>(request, spec)));
    std::vector<int32_t>& text = oracle.texts[requests.back()->seed()] = request.prompt;
    std::ranges::copy(model.alone(request), std::back_inserter(text));
  }
  serve(scheduler, model, oracle, up_to(4) == 1 ? 1 : 2, up_to(4) == 1 ? up_to(100) : INT32_MAX);
  for (const auto& request : requests) EXPECT_EQ(request->take_all().tokens, model.alone(request->spec()));
  EXPECT_EQ(scheduler.stats().pages_in_use, 0);
  return scheduler.stats();
}

TEST(Speculation, EveryRequestGetsItsOwnTokensUnderAnyPressure) {
  std::array<SchedulerStats, 5> by_kind{};
  for (uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const SchedulerStats stats = check_random_load(seed);
    SchedulerStats& total = by_kind[seed % by_kind.size()];
    total.preemptions += stats.preemptions;
    total.prefix_hit_tokens += stats.prefix_hit_tokens;
    total.accepted_tokens += stats.accepted_tokens;
  }
  for (const SchedulerStats& total : by_kind) {
    EXPECT_GT(total.preemptions, 0);
    EXPECT_GT(total.prefix_hit_tokens, 0);
    EXPECT_GT(total.accepted_tokens, 1000);
  }
}

TEST(Speculation, AWindowNeedsNoMorePages) {
  const CacheGroups plain{.windows = {64}, .step_tokens = 256};
  const CacheGroups drafting{.windows = {64}, .step_tokens = 256, .draft_reach = Speculator::kReach};
  EXPECT_EQ(drafting.pages_for(3000), plain.pages_for(3000));
}

/// One request of 500 tokens.
SchedulerStats run_alone(bool is_often_right) {
  const ModelSpec spec = small_spec();
  const Speculation speculation{.drafter = DraftSpec{.kind = DraftKind::Eagle, .model = spec}};
  Scheduler scheduler(spec, cache_of(256, 16), false, 1,
                      Speculator(spec, speculation, gpu_policy(kLlamaWork, kEagleWork)));
  HashModel model({0}, 0, kFewTokens);
  Oracle oracle(*speculation.drafter, 1);
  const auto request =
      std::make_shared<Request>(RequestSpec{.prompt = {1}, .max_new_tokens = 500, .end_tokens = {7}}, spec);
  std::vector<int32_t>& text = oracle.texts[request->seed()] = {1};
  if (is_often_right) std::ranges::copy(model.alone(request->spec()), std::back_inserter(text));
  scheduler.add(request);
  serve(scheduler, model, oracle, 2, INT32_MAX);
  return scheduler.stats();
}

TEST(Speculation, ADrafterThatIsOftenRightDraftsFar) { EXPECT_LT(run_alone(true).steps, 500 / 3); }

TEST(Speculation, ADrafterThatIsNeverRightBacksOffButKeepsTrying) {
  const SchedulerStats stats = run_alone(false);
  EXPECT_LT(stats.drafted_tokens, 500 / 5);
  EXPECT_GT(stats.drafted_tokens, 20);
}

std::vector<int> lengths_at(const DraftPolicy& policy, const std::vector<float>& rates, int other_rows = 0) {
  std::vector<DraftCandidate> candidates;
  for (const float rate : rates) {
    float chance = 1;
    for (float& each : candidates.emplace_back(DraftCandidate{.most = kMaxDrafts}).chances) each = chance *= rate;
  }
  const int rows = static_cast<int>(rates.size()) + other_rows;
  return policy.choose(candidates, {.rows = rows, .spare_rows = 2048 - rows});
}

TEST(DraftPolicy, DraftsGrowWithAcceptanceAndShrinkWithLoad) {
  const DraftPolicy policy = gpu_policy(kLlamaWork, kEagleWork);
  const std::vector<int> mixed = lengths_at(policy, {0.01F, 0.4F, 0.9F});
  EXPECT_EQ(mixed[0], 0);
  EXPECT_GT(mixed[1], 0);
  EXPECT_GT(mixed[2], mixed[1]);
  EXPECT_GT(lengths_at(policy, {0.7F})[0], lengths_at(policy, std::vector(64, 0.7F))[0]);
  EXPECT_GT(lengths_at(policy, std::vector(64, 0.7F))[0], 0);
  EXPECT_EQ(lengths_at(policy, std::vector(1024, 0.7F))[0], 0);
  EXPECT_EQ(lengths_at(policy, {0.7F}, 1500)[0], 0) << "prompts need the time";
}

TEST(DraftPolicy, ExpertsMakeDraftsDearer) {
  const Work experts{.bytes = 2e9, .expert_bytes = 58e9, .expert_share = 1 / 16.0, .weights = 3e9, .blocks = 96};
  EXPECT_LT(lengths_at(gpu_policy(experts), {0.6F})[0], lengths_at(gpu_policy(), {0.6F})[0]);
}

TEST(SuffixLookup, FindsTheLongestSuffixAndWhatFollowedIt) {
  for (uint64_t seed = 0; seed < 20; ++seed) {
    auto up_to = draws_for(seed);
    std::vector<int32_t> tokens;
    SuffixLookup lookup;
    while (tokens.size() < 400) {
      const auto size = static_cast<int>(tokens.size());
      const int from = size > 0 && up_to(3) == 1 ? up_to(size) - 1 : size;  // Quotes itself, or adds a token.
      for (int index = from; index < std::min(from + up_to(12), size); ++index)
        tokens.push_back(int32_t{tokens[index]});
      tokens.push_back(up_to(200));
      lookup.follow(tokens);
      std::multimap<int, int32_t> next_by_length;
      for (auto end = tokens.rbegin() + 1; end != tokens.rend(); ++end)
        next_by_length.emplace(std::mismatch(end, tokens.rend(), tokens.rbegin()).first - end, end[-1]);
      const int longest = next_by_length.empty() ? 0 : next_by_length.rbegin()->first;
      ASSERT_EQ(lookup.matched(), longest);
      if (longest == 0) continue;
      const auto [first, last] = next_by_length.equal_range(longest);
      EXPECT_TRUE(
          std::any_of(first, last, [&](const auto& entry) { return entry.second == lookup.draft(tokens, 1)[0]; }));
    }
  }
}

TEST(SuffixLookup, GoesOnWithAPeriodAndTrustsLongMatches) {
  std::vector<int32_t> tokens{9, 1, 2, 1, 2};
  SuffixLookup lookup;
  lookup.follow(tokens);
  EXPECT_EQ(lookup.draft(tokens, 5), (std::vector<int32_t>{1, 2, 1, 2, 1}));
  EXPECT_LT(lookup.chances()[3], 0.1);
  for (int index = 0; index < 40; ++index) tokens.push_back(1 + index % 2);
  lookup.follow(tokens);
  EXPECT_GT(lookup.chances()[3], 0.8);
}

}  // namespace
}  // namespace shardwise
