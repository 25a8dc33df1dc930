#include "harness.hpp"

namespace shardwise::op_tests {
namespace {

constexpr int kLinkTicks = 40;
constexpr int kLinkWords = 4096;

/// What a rank sends in a tick. Some ticks have nothing, and the stages differ in which.
std::vector<int32_t> stage_message(int rank, int stage, int tick) {
  std::vector<int32_t> words(pick(3, 70, stage, tick) == 0 ? 0 : 4 * (1 + pick(kLinkWords / 4, 71, stage, tick)));
  for (int i = 0; i < std::ssize(words); ++i) words[i] = pick(1 << 30, 72 + rank, tick, i);
  return words;
}

// Nothing waits between the ticks, so a stage that runs ahead would overwrite what the next has not taken.
COLLECTIVE_TEST_IF(each_stage_gets_what_the_stage_before_has_sent,
                   target.ranks <= 2 && target.dtype == DType::Float32) {
  Target target = ranks[0].target();
  target.stages = 3;
  Ranks model(target);
  std::vector<std::vector<std::span<int32_t>>> sent(model.size());
  std::vector<std::vector<std::span<int32_t>>> received(model.size());
  const auto message = [&](int rank, int tick) {
    const bool sends = rank >= 0 && rank + target.ranks < model.size();
    return sends ? stage_message(rank, rank / target.ranks, tick) : std::vector<int32_t>();
  };
  for (int rank = 0; rank < model.size(); ++rank) {
    for (int tick = 0; tick < kLinkTicks; ++tick) {
      const std::vector<int32_t> zeros(message(rank - target.ranks, tick).size());
      sent[rank].emplace_back(model[rank].array(message(rank, tick)), message(rank, tick).size());
      received[rank].emplace_back(model[rank].array(zeros), zeros.size());
    }
    model[rank].stage_link().reserve(sizeof(int32_t) * kLinkWords);
  }
  model.on_all([&](int rank) {
    model[rank].backend().activate();
    model[rank].stage_link().connect();
    for (int tick = 0; tick < kLinkTicks; ++tick)
      model[rank].stage_link().shift(std::as_bytes(sent[rank][tick]), std::as_writable_bytes(received[rank][tick]));
  });
  for (int rank = target.ranks; rank < model.size(); ++rank) {
    for (int tick = 0; tick < kLinkTicks; ++tick) {
      const std::span<int32_t> words = received[rank][tick];
      if (words.empty()) continue;
      EXPECT_TRUE(model[rank].read(words.data(), static_cast<int>(words.size())) == message(rank - target.ranks, tick))
          << "rank " << rank << ", tick " << tick;
    }
  }
}

}  // namespace
}  // namespace shardwise::op_tests
