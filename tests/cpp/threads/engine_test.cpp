// Many callers on one engine, for ThreadSanitizer to watch.

#include "runtime/engine.hpp"

#include <poll.h>

#include <latch>
#include <thread>

#include "../support.hpp"
#include "../values.hpp"

namespace shardwise {
namespace {

constexpr int kPrompts = 12;
constexpr int kCallers = 4;

RequestSpec numbered_request(int number) {
  RequestSpec spec{.prompt = std::vector<int32_t>(40 + 9 * number, number % 2),
                   .max_new_tokens = 24,
                   .sampling = {.temperature = 1, .frequency_penalty = 0.5},
                   .seed = static_cast<uint64_t>(number)};
  spec.prompt.back() = number;
  return spec;
}

ModelSpec spec_with_layers(int count) {
  ModelSpec spec = small_spec();
  spec.layers.resize(count, spec.layers.front());
  return spec;
}

/// Two ranks and a layer in each of some stages, and a cache of five pages.
class SharedEngine : public testing::TestWithParam<int> {
 protected:
  std::vector<int32_t> wait_for(int number) {
    const auto request = engine.submit({numbered_request(number)}).front();
    EXPECT_TRUE(request->wait(Request::Until::End, Seconds(60)));
    return request->take_all().tokens;
  }

  /// As an event loop would. It cancels once it has `enough` tokens.
  std::vector<int32_t> follow(int number, size_t enough) {
    RequestSpec wanted = numbered_request(number);
    const auto notifier = wanted.notifier = std::make_shared<Notifier>();
    const auto request = engine.submit({std::move(wanted)}).front();
    std::vector<int32_t> tokens;
    for (pollfd news{notifier->descriptor(), POLLIN}; poll(&news, 1, 60'000) == 1;) {
      notifier->clear();
      const Progress progress = request->take();
      tokens.insert(tokens.end(), progress.tokens.begin(), progress.tokens.end());
      if (progress.finish != Finish::Running) return tokens;
      if (tokens.size() >= enough) request->cancel();
    }
    ADD_FAILURE() << "the notifier stayed silent";
    return tokens;
  }

  const ModelSpec spec = spec_with_layers(GetParam());
  Engine engine{spec,
                sources_of(spec, random_values(spec, 1)),
                {.devices = {.names = std::vector<std::string>(size_t{2} * GetParam(), "cpu"),
                             .stages = GetParam(),
                             .reproducible = true,
                             .threads = 4},
                 .kv_cache_bytes = 5 * kPageTokens * 2 * 2 * 16 * sizeof(float),
                 .prefix_cache = true},
                [](const ReadingNotice&) {},
                [] {}};
};

INSTANTIATE_TEST_SUITE_P(Stages, SharedEngine, testing::Values(1, 2));

TEST_P(SharedEngine, CallersThatWaitStreamAndCancelGetTheirOwnTokens) {
  std::vector<std::vector<int32_t>> alone(kPrompts);
  for (int number = 0; number < kPrompts; ++number) alone[number] = wait_for(number);
  const auto call = [&](int caller) {
    for (int turn = 0; turn < 5 * kPrompts; ++turn) {
      const int number = (turn + 5 * caller) % kPrompts;
      const bool cancels = turn % 5 == 0;
      const std::vector<int32_t> tokens = turn % 2 == 0 ? follow(number, cancels ? 3 : SIZE_MAX) : wait_for(number);
      const size_t length = cancels ? tokens.size() : alone[number].size();
      EXPECT_TRUE(std::ranges::equal(tokens, std::span(alone[number]).first(length))) << number;
      EXPECT_LE(engine.stats().pages_in_use, 5);
      EXPECT_EQ(engine.memory().size(), 2 * GetParam());
    }
  };
  std::vector<std::jthread> callers(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) callers[caller] = std::jthread(call, caller);
  callers.clear();
  EXPECT_GT(engine.stats().prefix_hit_tokens, 0);
}

TEST_P(SharedEngine, ClosingReachesEveryCaller) {
  std::latch started(kCallers);
  // They outlive the threads, since the sanitizer cannot see how libstdc++ counts the holders of an exception.
  std::vector<std::exception_ptr> errors(kCallers);
  const auto call = [&](int caller) {
    wait_for(caller);
    started.count_down();
    try {
      while (true) caller % 2 == 0 ? follow(caller, SIZE_MAX) : wait_for(caller);
    } catch (const Error&) {
      errors[caller] = std::current_exception();
    }
  };
  std::vector<std::jthread> callers(kCallers);
  for (int caller = 0; caller < kCallers; ++caller) callers[caller] = std::jthread(call, caller);
  started.wait();
  engine.close();
  callers.clear();
  for (const auto& error : errors)
    EXPECT_TRUE(fails_with(ErrorKind::State, "closed", [&] { std::rethrow_exception(error); }));
  EXPECT_TRUE(fails_with(ErrorKind::State, "closed", [&] { engine.stats(); }));
}

}  // namespace
}  // namespace shardwise
