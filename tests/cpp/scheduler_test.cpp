#include "runtime/scheduler.hpp"

#include <deque>

#include "hash_model.hpp"
#include "support.hpp"

namespace shardwise {
namespace {

/// Runs until idle, withdrawing the steps that have more than `affordable_rows`.
void drain(Scheduler& scheduler, int max_batched_tokens, size_t steps_in_flight, int affordable_rows = INT32_MAX,
           HashModel* used = nullptr) {
  HashModel fresh;
  HashModel& model = used != nullptr ? *used : fresh;
  std::deque<std::pair<PlannedStep, std::vector<Sampled>>> in_flight;
  for (int round = 0; !scheduler.idle(); ++round) {
    ASSERT_LT(round, 100'000) << "the scheduler makes no progress";
    PlannedStep step = scheduler.plan();
    ASSERT_LE(step.batch.size().rows, max_batched_tokens);
    const bool too_large = step.batch.size().rows > affordable_rows;
    const bool runs = !step.batch.rows.empty() && !too_large;
    if (runs) in_flight.emplace_back(step, model.run(step.batch));
    const size_t keep = runs ? steps_in_flight - 1 : 0;
    for (; in_flight.size() > keep; in_flight.pop_front()) scheduler.commit(in_flight[0].first, {in_flight[0].second});
    if (too_large) scheduler.withdraw(step, nullptr);
  }
}

std::vector<int32_t> alone(const RequestSpec& spec) { return HashModel().alone(spec); }

TEST(Scheduler, StepsGrowBackAfterAShortageEvenIfItIsNeverIdle) {
  ModelSpec spec = small_spec();
  spec.context = 4096;
  Scheduler scheduler(spec, cache_of(8, 512));
  for (int index = 0; index < 8; ++index) {
    scheduler.add(std::make_shared<Request>(RequestSpec{.prompt = {index}, .max_new_tokens = 4000}, spec));
  }
  for (int halving = 0; halving < 3; ++halving) scheduler.withdraw(scheduler.plan(), nullptr);
  HashModel model;
  std::vector<int> rows;
  while (rows.size() < 1000) {
    PlannedStep step = scheduler.plan();
    rows.push_back(step.batch.size().rows);
    scheduler.commit(step, {model.run(step.batch)});
  }
  EXPECT_EQ(rows.front(), 1);
  EXPECT_EQ(rows.back(), 8);
}

/// Of a drained scheduler: each request got what it would get alone, and no page is left in use.
void expect_own_tokens(const Scheduler& scheduler, const HashModel& model,
                       const std::vector<std::shared_ptr<Request>>& requests, uint64_t seed) {
  for (const auto& request : requests)
    EXPECT_EQ(request->take().tokens, model.alone(request->spec())) << "seed " << seed;
  EXPECT_EQ(scheduler.stats().pages_in_use, 0);
}

TEST(Scheduler, EveryRequestGetsItsOwnTokensUnderAnyPressure) {
  const ModelSpec spec = small_spec();
  for (uint64_t seed = 0; seed < 40; ++seed) {
    auto up_to = draws_for(seed);
    const int max_batched_tokens = up_to(100);
    const std::vector<int> windows = windows_for(seed);
    HashModel model(windows);
    Scheduler scheduler(spec,
                        cache_of(max_batched_tokens, (3 + up_to(12)) * static_cast<int>(windows.size()), windows));
    std::vector<std::shared_ptr<Request>> requests;
    for (int index = 0; index < 12; ++index) {
      RequestSpec request{
          .prompt = std::vector<int32_t>(up_to(130), index), .max_new_tokens = up_to(120), .end_tokens = {7}};
      scheduler.add(requests.emplace_back(std::make_shared<Request>(std::move(request), spec)));
    }
    drain(scheduler, max_batched_tokens, 1 + seed % 2, up_to(150), &model);
    expect_own_tokens(scheduler, model, requests, seed);
  }
}

std::shared_ptr<Request> add(Scheduler& scheduler, const ModelSpec& spec, std::vector<int32_t> prompt, int new_tokens) {
  auto request = std::make_shared<Request>(
      RequestSpec{.prompt = std::move(prompt), .max_new_tokens = new_tokens, .end_tokens = {7}}, spec);
  scheduler.add(request);
  return request;
}

TEST(Scheduler, SharedPrefixesGiveTheSameTokensUnderAnyPressure) {
  const ModelSpec spec = small_spec();
  SchedulerStats total;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    auto up_to = draws_for(seed);
    const int max_batched_tokens = up_to(200);
    const std::vector<int> windows = windows_for(seed);
    HashModel model(windows);
    Scheduler scheduler(spec, cache_of(max_batched_tokens, (5 + up_to(12)) * static_cast<int>(windows.size()), windows),
                        true);
    std::vector<std::shared_ptr<Request>> requests;
    for (int index = 0; index < 24; ++index) {
      std::vector<int32_t> prompt;  // Pieces of two kinds, so that the same page follows different ones.
      const int piece = seed % 3 == 0 ? 24 : kPageTokens;
      for (int left = up_to(4 * kPageTokens / piece); left > 0; --left) prompt.resize(prompt.size() + piece, up_to(2));
      if (up_to(3) > 1) prompt.resize(up_to(static_cast<int>(prompt.size())));
      requests.push_back(add(scheduler, spec, std::move(prompt), up_to(120)));
    }
    drain(scheduler, max_batched_tokens, 1 + seed % 2, up_to(300), &model);
    expect_own_tokens(scheduler, model, requests, seed);
    total.preemptions += scheduler.stats().preemptions;
    total.prefix_hit_tokens += scheduler.stats().prefix_hit_tokens;
  }
  EXPECT_GT(total.preemptions, 60);
  EXPECT_GT(total.prefix_hit_tokens, 60 * 10 * kPageTokens);
}

TEST(Scheduler, ImagesKeepTheirRowsAndPrefixesUnderAnyPressure) {
  SchedulerStats total;
  int cuts[2] = {};  // Of images that attend one way, and both.
  for (uint64_t seed = 0; seed < 40; ++seed) {
    auto up_to = draws_for(seed);
    ModelSpec spec = small_spec();
    spec.images.two_way = seed % 4 < 2 ? TwoWayLayers::All : TwoWayLayers::None;
    const int max_batched_tokens = 90 + up_to(60);
    const std::vector<int> windows = windows_for(seed);
    HashModel model(windows);
    Scheduler scheduler(spec, cache_of(max_batched_tokens, (6 + up_to(8)) * static_cast<int>(windows.size()), windows),
                        true);
    std::vector<std::shared_ptr<Request>> requests;
    for (int index = 0; index < 16; ++index) {
      RequestSpec request{.max_new_tokens = up_to(80), .end_tokens = {7}};
      for (int left = up_to(2); left > 0; --left) {  // Two images have the same placeholders.
        request.prompt.resize(request.prompt.size() + 20, 1);
        request.images.push_back({static_cast<int>(request.prompt.size()), HashModel::image(up_to(2), 70, spec)});
        request.prompt.resize(request.prompt.size() + 70 + 1, 2);
      }
      scheduler.add(requests.emplace_back(std::make_shared<Request>(std::move(request), spec)));
    }
    drain(scheduler, max_batched_tokens, 1 + seed % 2, INT32_MAX, &model);
    expect_own_tokens(scheduler, model, requests, seed);
    cuts[spec.images.two_way == TwoWayLayers::All ? 1 : 0] += model.cut_images;
    total.preemptions += scheduler.stats().preemptions;
    total.prefix_hit_tokens += scheduler.stats().prefix_hit_tokens;
  }
  EXPECT_GT(cuts[0], 20);
  EXPECT_EQ(cuts[1], 0);
  EXPECT_GT(total.preemptions, 10);
  EXPECT_GT(total.prefix_hit_tokens, 40 * 3 * kPageTokens);
}

TEST(Scheduler, RecurrentStateGivesTheSameTokensUnderAnyPressure) {
  const ModelSpec spec = small_spec();
  SchedulerStats total;
  for (uint64_t seed = 0; seed < 80; ++seed) {
    auto up_to = draws_for(seed);
    const int max_batched_tokens = up_to(200);
    const int state_pages = up_to(4);
    const std::vector<int> windows = windows_for(seed);
    const int pages = (5 + up_to(20)) * static_cast<int>(windows.size()) + state_pages * up_to(4);
    HashModel model(windows, state_pages);
    Scheduler scheduler(spec, cache_of(max_batched_tokens, pages, windows, 2, state_pages), seed % 8 != 0);
    std::vector<std::shared_ptr<Request>> requests;
    for (int index = 0; index < 24; ++index) {
      std::vector<int32_t> prompt;
      for (int left = up_to(4); left > 0; --left) prompt.resize(prompt.size() + kPageTokens, up_to(2));
      if (up_to(3) > 1) prompt.resize(up_to(static_cast<int>(prompt.size())));
      requests.push_back(add(scheduler, spec, std::move(prompt), up_to(120)));
    }
    drain(scheduler, max_batched_tokens, 1 + seed % 2, up_to(300), &model);
    expect_own_tokens(scheduler, model, requests, seed);
    total.preemptions += scheduler.stats().preemptions;
    total.prefix_hit_tokens += scheduler.stats().prefix_hit_tokens;
  }
  EXPECT_GT(total.preemptions, 80);
  EXPECT_GT(total.prefix_hit_tokens, 80 * 3 * kPageTokens);
}

/// A recurrent model with a prefix cache, whose results are checked.
struct RecurrentServer {
  static constexpr int kStatePages = 3;

  explicit RecurrentServer(int pages) : scheduler(spec, cache_of(256, pages, {0}, 2, kStatePages), true) {}

  /// Gives each prompt's cached tokens, and appends its answer to it.
  std::vector<int> serve(std::span<std::vector<int32_t>> prompts, int new_tokens) {
    std::vector<std::shared_ptr<Request>> requests;
    for (const auto& prompt : prompts) {
      requests.push_back(std::make_shared<Request>(
          RequestSpec{.prompt = prompt, .max_new_tokens = new_tokens, .end_tokens = {131}}, spec));
      scheduler.add(requests.back());
    }
    drain(scheduler, 256, 2, INT32_MAX, &model);
    std::vector<int> cached;
    for (size_t index = 0; index < prompts.size(); ++index) {
      const Progress progress = requests[index]->take();
      EXPECT_EQ(progress.tokens, model.alone(requests[index]->spec()));
      prompts[index].insert(prompts[index].end(), progress.tokens.begin(), progress.tokens.end());
      cached.push_back(progress.cached_tokens);
    }
    return cached;
  }

  int serve(std::vector<int32_t>& prompt, int new_tokens) { return serve({&prompt, 1}, new_tokens).front(); }

  const ModelSpec spec = [] {
    ModelSpec longer = small_spec();
    longer.context = 4096;
    longer.vocabulary = 132;
    return longer;
  }();
  HashModel model{{0}, kStatePages};
  Scheduler scheduler;
};

TEST(Scheduler, ARecurrentChatGoesOnFromItsAnswerOrElseFromItsPrompt) {
  RecurrentServer server(200);
  std::vector<int32_t> chat(400, 1);
  EXPECT_EQ(server.serve(chat, 300), 0);
  EXPECT_EQ(server.scheduler.stats().pages_cached, 10 + 2 * RecurrentServer::kStatePages);
  std::vector<int32_t> rewritten(chat.begin(), chat.begin() + 390);
  rewritten.resize(500, 2);
  chat.resize(720, 2);
  EXPECT_EQ(server.serve(chat, 5), 640);
  EXPECT_EQ(server.serve(rewritten, 5), 384);
}

TEST(Scheduler, ARecurrentChatGoesOnFromItsAnswerIfTheLastTokensAreRewritten) {
  for (int answer = 200; answer < 200 + kPageTokens; ++answer) {
    RecurrentServer server(200);
    std::vector<int32_t> chat(100, 1);
    server.serve(chat, answer);
    const int kept = 100 + answer - kUnsettledTokens;
    chat.resize(kept);
    chat.resize(400, 131);
    EXPECT_EQ(server.serve(chat, 1), kept / kPageTokens * kPageTokens) << answer;
  }
}

TEST(Scheduler, RecurrentPromptsThatArriveTogetherShareSnapshots) {
  RecurrentServer server(200);
  std::vector<std::vector<int32_t>> same(3, std::vector<int32_t>(600, 1));
  EXPECT_EQ(server.serve(same, 2), (std::vector{0, 576, 576}));
  std::vector<std::vector<int32_t>> alike(4, std::vector<int32_t>(700, 2));
  for (int index = 0; index < 4; ++index) alike[index].resize(900, 3 + index);
  EXPECT_EQ(server.serve(alike, 2), (std::vector{0, 0, 640, 640}));  // The second shows where they part.
}

TEST(Scheduler, ARecurrentPromptThatFillsTheCacheDoesWithoutItsSnapshot) {
  RecurrentServer server(4 + 2 * RecurrentServer::kStatePages);
  std::vector<int32_t> chat(150, 1);
  server.serve(chat, 1);
  chat.resize(7 * kPageTokens, 1);
  EXPECT_EQ(server.serve(chat, 1), 0);
}

TEST(Scheduler, PromptsThatArriveTogetherAreRunOnce) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(2048, 64), true);
  std::vector<std::shared_ptr<Request>> requests(4);
  for (auto& request : requests) request = add(scheduler, spec, std::vector<int32_t>(256, 1), 1);
  drain(scheduler, 2048, 2);
  for (const auto& request : requests) EXPECT_EQ(request->take().cached_tokens, request == requests[0] ? 0 : 240);
}

/// Runs prompts one after another through a prefix cache.
struct PromptsInTurn {
  explicit PromptsInTurn(int pages, int idle_limit = INT32_MAX)
      : scheduler(spec,
                  {{.step_tokens = 2048},
                   PagePool(
                       pages, 1, [this](int count) { return (grown += count) > 0; }, idle_limit)},
                  true) {}

  /// The prompt repeats `token`, and then has `others` more.
  int cached_tokens(int32_t token, int count, int others = 0) {
    std::vector<int32_t> prompt(count, token);
    prompt.resize(count + others, token + 1);
    const auto request = std::make_shared<Request>(
        RequestSpec{.prompt = std::move(prompt), .max_new_tokens = 1, .end_tokens = {7}, .cache_scope = scope}, spec);
    scheduler.add(request);
    drain(scheduler, 2048, 1, INT32_MAX, &model);
    const Progress progress = request->take();
    EXPECT_EQ(progress.tokens, alone(request->spec()));
    return progress.cached_tokens;
  }

  ModelSpec spec = small_spec();
  std::string scope;
  int grown = 0;
  Scheduler scheduler;
  HashModel model;
};

TEST(Scheduler, APrefixIsFoundOnlyInItsScope) {
  PromptsInTurn prompts(32);
  for (const int count : {40, 150}) {
    for (const auto& [scope, known] : {std::pair{"a", false}, {"b", false}, {"", false}, {"a", true}, {"b", true}}) {
      prompts.scope = scope;
      EXPECT_EQ(prompts.cached_tokens(count / 10, count), known ? count / 16 * 16 : 0) << scope;
    }
  }
}

TEST(Scheduler, NoPromptWaitsForAnotherScopeToWriteItsPrefix) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(2048, 64), true);
  for (const char* scope : {"a", "b", "a"}) {
    scheduler.add(
        std::make_shared<Request>(RequestSpec{.prompt = std::vector<int32_t>(100), .cache_scope = scope}, spec));
  }
  EXPECT_EQ(scheduler.plan().batch.rows.size(), 200);
}

TEST(Scheduler, IdlePrefixesStayWithinTheirLimit) {
  PromptsInTurn prompts(1000, 4);
  for (int32_t token = 1; token <= 30; ++token) prompts.cached_tokens(token, 130);
  EXPECT_EQ(prompts.scheduler.stats().pages_cached, 4);
  EXPECT_EQ(prompts.grown, 4 + 3);
  EXPECT_EQ(prompts.cached_tokens(29, 130), 128);
  EXPECT_EQ(prompts.cached_tokens(28, 130), 0);
  EXPECT_EQ(prompts.cached_tokens(31, 250), 0);
}

TEST(Scheduler, ThePrefixThatWasUsedLongestAgoGoesFirstFromItsEnd) {
  PromptsInTurn prompts(6);
  for (const auto& [token, found] : {std::pair{1, 0}, {2, 0}, {1, 128}, {3, 0}, {1, 128}, {2, 64}}) {
    EXPECT_EQ(prompts.cached_tokens(token, 130), found) << token;
  }
}

TEST(Scheduler, APageThatStartsAlikeGivesItsWholeRuns) {
  PromptsInTurn prompts(16);
  EXPECT_EQ(prompts.cached_tokens(1, 100), 0);
  EXPECT_EQ(prompts.cached_tokens(1, 120), 96);
  EXPECT_EQ(prompts.cached_tokens(1, 95, 20), 80);
  EXPECT_EQ(prompts.cached_tokens(1, 47, 20), 32);
  EXPECT_EQ(prompts.cached_tokens(1, 15, 20), 0);
  EXPECT_EQ(prompts.cached_tokens(1, 112), 96);
  EXPECT_EQ(prompts.cached_tokens(1, 113), 112);
}

TEST(Scheduler, APageWithNoNewRunIsNotKept) {
  PromptsInTurn prompts(16);
  for (const int count : {15, 40, 47, 33, 20}) prompts.cached_tokens(1, count, 0);
  EXPECT_EQ(prompts.scheduler.stats().pages_cached, 1);
}

TEST(Scheduler, APromptThatFillsTheCacheNeedsNoPageToCopyFrom) {
  PromptsInTurn prompts(2);
  EXPECT_EQ(prompts.cached_tokens(1, 100), 0);
  EXPECT_EQ(prompts.cached_tokens(1, 120), 64);
}

TEST(Scheduler, FiveWindowsInSixServeAConversationFromAThirdOfTheCache) {
  ModelSpec spec = small_spec();
  spec.context = 4096;
  const std::vector<int> windows{200, 200, 200, 200, 200, 0};
  HashModel model(windows);
  Scheduler scheduler(spec, cache_of(128, 6 * spec.context / kPageTokens / 3, windows), true);
  EXPECT_EQ(scheduler.stats().token_capacity, spec.context);
  std::vector<int32_t> history;
  for (const int added : {3000, 500, 77, 200}) {
    const auto known = static_cast<int>(history.size());
    for (int index = 0; index < added; ++index) history.push_back(static_cast<int32_t>(mix_bits(history.size()) % 131));
    const auto request = add(scheduler, spec, history, 70);
    drain(scheduler, 128, 2, INT32_MAX, &model);
    const Progress progress = request->take();
    EXPECT_EQ(progress.tokens, model.alone(request->spec()));
    EXPECT_EQ(progress.cached_tokens, std::max(known - 1, 0) / 16 * 16);
    history.insert(history.end(), progress.tokens.begin(), progress.tokens.end());
  }
}

TEST(Scheduler, AWindowedSequenceThatCannotFitFailsAndOthersDoNotThrash) {
  ModelSpec spec = small_spec();
  spec.context = 4096;
  for (const auto& [windows, pages] : {std::pair{std::vector{512}, 8}, {{512, 0}, 24}}) {
    for (const auto& [prompt, new_tokens] : {std::pair{1000, 1}, {10, 2000}}) {
      HashModel model(windows);
      Scheduler scheduler(spec, cache_of(256, pages, windows));
      const auto request = std::make_shared<Request>(
          RequestSpec{.prompt = std::vector<int32_t>(prompt), .max_new_tokens = new_tokens}, spec);
      scheduler.add(request);
      drain(scheduler, 256, 2, INT32_MAX, &model);
      EXPECT_TRUE(fails_with(ErrorKind::OutOfMemory, "it is capped at", [&] { request->take_all(); }));
    }
  }
  HashModel model({512});
  Scheduler scheduler(spec, cache_of(256, 18, {512}));
  for (int32_t token = 0; token < 3; ++token)
    scheduler.add(
        std::make_shared<Request>(RequestSpec{.prompt = std::vector(1000, token), .max_new_tokens = 300}, spec));
  drain(scheduler, 256, 2, INT32_MAX, &model);
  EXPECT_LE(scheduler.stats().preemptions, 2);
}

TEST(Scheduler, EveryStreamDecodesInEveryStep) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(2048, 2000));
  const auto notifier = std::make_shared<Notifier>();
  for (int count = 0; count < 1500; ++count)
    scheduler.add(
        std::make_shared<Request>(RequestSpec{.prompt = {1}, .notifier = notifier, .max_new_tokens = 9}, spec));
  for (int step = 0; step < 2; ++step) EXPECT_EQ(scheduler.plan().batch.outputs.size(), 1500);
}

// The capacity that the server reports is a promise.
TEST(Scheduler, ASequenceOfTheStatedCapacityFits) {
  ModelSpec spec = small_spec();
  spec.context = 2048;
  for (uint64_t seed = 0; seed < 40; ++seed) {
    auto up_to = draws_for(seed);
    const int max_batched_tokens = up_to(200);
    HashModel model(windows_for(seed));
    Scheduler scheduler(spec, cache_of(max_batched_tokens, 2 + up_to(30), windows_for(seed)), seed % 2 == 0);
    const int length = std::min(scheduler.stats().token_capacity, spec.context - 1);
    const int prompt = std::max(length - up_to(100), 1);
    const auto request = add(scheduler, spec, std::vector<int32_t>(prompt, 3), length - prompt + 1);
    drain(scheduler, max_batched_tokens, 2, INT32_MAX, &model);
    EXPECT_EQ(request->take_all().tokens, model.alone(request->spec())) << "seed " << seed;
  }
}

TEST(Scheduler, ManySequencesRunAtOnceIfTheCacheCanSeeThemThrough) {
  const ModelSpec spec = small_spec();
  for (const auto& [new_tokens, running] : {std::pair{3, 900}, {70, 500}, {500, 256}}) {
    Scheduler scheduler(spec, cache_of(2048, 1000));
    std::vector<std::shared_ptr<Request>> requests(900);
    for (int32_t index = 0; index < 900; ++index)
      requests[index] = add(scheduler, spec, {index % 131, index / 131}, new_tokens);
    PlannedStep step = scheduler.plan();
    EXPECT_EQ(step.batch.outputs.size(), running);
    if (running == 256) continue;
    HashModel model;
    scheduler.commit(step, {model.run(step.batch)});
    drain(scheduler, 2048, 2, INT32_MAX, &model);
    EXPECT_EQ(scheduler.stats().preemptions, 0);
    for (const auto& request : requests) ASSERT_EQ(request->take().tokens, alone(request->spec()));
  }
}

// Each comes to hold seven pages, and two for its window. Prompts may take 64 more.
TEST(Scheduler, ASequenceIsChargedOnlyItsWindowOnceItsPromptHasRun) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(2048, 2700 + 64, {0, 64}));
  for (int32_t index = 0; index < 310; ++index) add(scheduler, spec, {index % 131, index / 131}, 440);
  PlannedStep step = scheduler.plan();
  EXPECT_EQ(step.batch.outputs.size(), 300);
  HashModel model({0, 64});
  scheduler.commit(step, {model.run(step.batch)});
  drain(scheduler, 2048, 2, INT32_MAX, &model);
  EXPECT_EQ(scheduler.stats().preemptions, 0);
}

TEST(Scheduler, PromptsDoNotHoldUpAStreamForLong) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(2048, 256));
  scheduler.add(std::make_shared<Request>(RequestSpec{.prompt = {1}, .notifier = std::make_shared<Notifier>()}, spec));
  for (int count = 0; count < 16; ++count) add(scheduler, spec, std::vector<int32_t>(500), 1);
  EXPECT_EQ(scheduler.plan().batch.rows.size(), 2048);
  EXPECT_EQ(scheduler.plan().batch.rows.size(), 1024);
}

TEST(Scheduler, PromptsTakeAWholeStepOnlyWhileNothingDecodesOrIfTheModelHasExperts) {
  const auto rows_of_second_step = [](const ModelSpec& spec, int prompt_tokens) {
    Scheduler scheduler(spec, cache_of(8192, 4096));
    for (int tokens = 0; tokens < 20'000; tokens += prompt_tokens)
      add(scheduler, spec, std::vector<int32_t>(prompt_tokens), 5);
    EXPECT_EQ(scheduler.plan().batch.rows.size(), 8192);
    return scheduler.plan().batch.rows.size();
  };
  ModelSpec spec = small_spec();
  EXPECT_EQ(rows_of_second_step(spec, 500), 2048);
  EXPECT_EQ(rows_of_second_step(spec, 8), 3072);
  spec.layers = {{MoeSpec{}}};
  EXPECT_EQ(rows_of_second_step(spec, 500), 8192);
}

TEST(Scheduler, ACancelledRequestRunsNoFurtherStep) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(16, 8));
  const auto request = std::make_shared<Request>(RequestSpec{.prompt = std::vector<int32_t>(100)}, spec);
  scheduler.add(request);
  EXPECT_EQ(scheduler.plan().batch.rows.size(), 16);
  request->cancel();
  scheduler.drop(scheduler.cancelled());
  EXPECT_TRUE(scheduler.plan().batch.rows.empty());
  EXPECT_EQ(request->take().finish, Finish::Cancelled);
  EXPECT_EQ(scheduler.stats().pages_in_use, 0);
}

TEST(Scheduler, RequestsAreCancelledWhereverTheyWait) {
  const ModelSpec spec = small_spec();
  Scheduler scheduler(spec, cache_of(16, 8));
  std::vector<std::shared_ptr<Request>> requests;
  for (int32_t index = 0; index < 30; ++index) {
    requests.push_back(std::make_shared<Request>(RequestSpec{.prompt = {index}, .max_new_tokens = 1}, spec));
    if (index == 7) requests.back()->cancel();
    scheduler.add(requests.back());
  }
  requests[20]->cancel();
  EXPECT_EQ(scheduler.cancelled(), (std::vector<uint64_t>{8, 21}));
  scheduler.drop(std::vector<uint64_t>{21});
  EXPECT_EQ(scheduler.cancelled(), std::vector<uint64_t>{8});
  scheduler.drop(scheduler.cancelled());
  drain(scheduler, 16, 2);
  for (int index = 0; index < 30; ++index) {
    EXPECT_EQ(requests[index]->take().finish, index == 7 || index == 20 ? Finish::Cancelled : Finish::Length);
    requests[index]->cancel();
  }
  EXPECT_TRUE(scheduler.cancelled().empty());
}

TEST(Scheduler, ACacheThatCannotGrowFailsOnlyWhatDoesNotFit) {
  const ModelSpec spec = small_spec();
  int pages = 0;
  const auto grow = [&](int count) {
    const bool fits = pages + count <= 3;
    pages += fits ? count : 0;
    return fits;
  };
  Scheduler scheduler(spec, {{.step_tokens = 64}, PagePool(100, 100, grow)});
  const auto before = add(scheduler, spec, std::vector<int32_t>(100), 2);
  const auto large = add(scheduler, spec, std::vector<int32_t>(200), 2);
  const auto after = add(scheduler, spec, std::vector<int32_t>(150), 2);
  drain(scheduler, 64, 2);
  EXPECT_TRUE(fails_with(ErrorKind::OutOfMemory, "200 tokens: the device has no memory", [&] { large->take(); }));
  for (const auto& request : {before, after}) EXPECT_EQ(request->take().tokens, alone(request->spec()));
}

}  // namespace
}  // namespace shardwise
