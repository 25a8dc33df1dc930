#include <algorithm>

#include "harness.hpp"

namespace shardwise::op_tests {
namespace {

StepResult sample(Device& device, const Values& logits, std::vector<Output> outputs) {
  const Device::Scope scope(device);
  const Rows rows = device.input(DType::Float32, logits);
  return device.run(make_sampling_batch(std::move(outputs)),
                    [&](const Step& step) { device.backend().sample(step, rows); });
}

void check_log_sum(const float* logits, int count, float found) {
  double total = 0;
  for (int token = 0; token < count; ++token) total += std::exp(double{logits[token]});
  // The sum has four lanes or more. A fast exponential of up to 16 has 32 ulp, and the logarithm and the shift round.
  const int roundings = count / 4 + 16 + 32;
  EXPECT_NEAR(found, std::log(total), (roundings + 4 * std::abs(std::log(total))) * kUlp);
}

OP_TEST(greedy_sampling_takes_the_lowest_id_among_the_largest) {
  for (const int count : {5, 1003, 16391}) {  // A GPU block takes 16,384 at a time.
    SCOPED_TRACE(str_cat(count, " tokens"));
    const Range ties[] = {{0, count - 1}, {count - 1, count - 1}, {count / 2, count / 2 + 1}, {3, count - 1}};
    Values logits(std::size(ties), count, [](int row, int token) { return pick(4096, 30, row, token) / 512.0F - 12; });
    for (int row = 0; row < logits.rows; ++row) logits[row][ties[row].begin] = logits[row][ties[row].end] = row - 2.0F;
    std::vector<Output> outputs(logits.rows);
    for (Output& output : outputs) output.wants_logprob = true;
    outputs[1].copy_to = 1;
    outputs[2].copy_to = 0;
    outputs[3].given_token = 2;
    const StepResult result = sample(device, logits, outputs);
    for (int row = 0; row < logits.rows; ++row) {
      const int token = row == 3 ? 2 : ties[row].begin;
      EXPECT_EQ(result.sampled[row].token, token);
      EXPECT_EQ(result.sampled[row].logit, logits[row][token]);
      check_log_sum(logits[row], count, result.sampled[row].log_sum);
    }
    EXPECT_TRUE(std::equal(logits[2], logits[2] + count, result.logits));
    EXPECT_TRUE(std::equal(logits[1], logits[1] + count, result.logits + count));
  }
}

OP_TEST(logits_that_are_not_finite_give_no_token) {
  constexpr int kCount = 4099;
  Values logits(4, kCount);
  logits[0][kCount - 1] = NAN;
  logits[1][0] = INFINITY;
  logits[2][2000] = -INFINITY;
  const StepResult result = sample(device, logits, std::vector<Output>(4));
  for (int row = 0; row < 4; ++row) EXPECT_EQ(result.sampled[row].token, row < 3 ? kNoToken : 0) << "row " << row;
}

OP_TEST(top_logits_are_the_largest_and_the_lowest_ids_among_equals) {
  constexpr int kCount = 16391;
  const int counts[] = {1, 20, 0, 1024, 1025, 5000, kCount};  // A GPU changes its search at 1,024 and at 4,096.
  for (const int levels : {1, 7, 3000, 1 << 22}) {
    const Values logits(std::size(counts), kCount,
                        [&](int row, int token) { return pick(levels, 31, row, token) * 8.0F / levels - 4; });
    std::vector<Output> outputs;
    for (const int count : counts) {
      const int first = outputs.empty() ? 0 : outputs.back().top.end;
      outputs.push_back(
          {.top = {first, first + count}, .options = {.temperature = 1, .top_k = 5, .repetition_penalty = 9}});
    }
    const StepResult result = sample(device, logits, outputs);
    for (int row = 0; row < logits.rows; ++row) {
      std::vector<std::pair<float, int>> expected(kCount);
      std::vector<std::pair<float, int>> found;
      for (int token = 0; token < kCount; ++token) expected[token] = {-logits[row][token], token};
      for (const TopLogit& top : result.top_logits.subspan(outputs[row].top.begin, counts[row]))
        found.emplace_back(-top.logit, top.token);
      std::ranges::sort(expected);
      std::ranges::sort(found);
      expected.resize(counts[row]);
      EXPECT_TRUE(found == expected) << counts[row] << " of " << levels << " levels";
    }
  }
}

OP_TEST(a_row_takes_its_token_and_position_from_a_slot) {
  Values logits(3, 40);
  for (int row = 0; row < logits.rows; ++row) logits[row][10 + row] = 1;
  const Rows rows = device.input(DType::Float32, logits);
  Batch first = make_sampling_batch(std::vector<Output>(3));
  first.rows[2].position = 17;
  device.run(first, [&](const Step& step) { device.backend().sample(step, rows); });

  Batch second = make_batch(std::vector<Run>(3, {.positions = {4, 5}}));
  second.rows[0].token = ~2;
  second.rows[1].token = 7;
  second.rows[2].token = ~0;
  second.rows[2].rotary_length = 30;
  std::vector<int> found;
  device.run(second, [&](const Step& step) {
    for (const BatchRow& row : device.read(step.rows, 3))
      found.insert(found.end(), {row.token, row.position, row.position_id, row.rotary_length, row.page_table});
  });
  EXPECT_EQ(found, (std::vector{12, 18, 18, 19, 0, 7, 4, 4, 0, 1, 10, 1, 1, 30, 2}));
}

/// The seed with which the row at position 0 has this noise key. It undoes derive_key.
uint64_t seed_giving(uint64_t key) {
  key = (key ^ key >> 31 ^ key >> 62) * 0x319642b2d24d8ec3ULL;
  key = (key ^ key >> 27 ^ key >> 54) * 0x96de1b173f119089ULL;
  return (key ^ key >> 30 ^ key >> 60) - 2 * 0x9e3779b97f4a7c15ULL;
}

/// Logits that fall from place to place in equal pairs, with the places scattered over the ids.
struct Ladder {
  static constexpr int kCount = 16391;
  static constexpr float kTemperature = 0.45F;

  static int token(int place) { return (place * 7919 + 11) % kCount; }
  static float logit(int place) { return 3 - static_cast<float>(place >> 1) / 1024; }
  static double scaled(int place) { return (logit(place) - logit(0)) / double{kTemperature}; }

  static double weight_before(int end) {
    double weight = 0;
    for (int place = 0; place < end; ++place) weight += std::exp(scaled(place));
    return weight;
  }

  /// The key that gives one token the largest noise there is, about 44. That token is drawn if it survives.
  static uint64_t key_favouring(int place) { return -(token(place) + uint64_t{1}) * 0x9e3779b97f4a7c15ULL; }

  /// Whether `drawn` is among the first `kept`, and has their largest score. The slack covers float32 scores up to 44.
  static bool is_best(int drawn, int kept, uint64_t key) {
    double best = -INFINITY;
    double own = -INFINITY;
    for (int place = 0; place < kept; ++place) {
      const double uniform = static_cast<double>(derive_key(key, token(place)) | 1) * 0x1p-64;
      const double score = scaled(place) - std::log(-std::log1p(-uniform));
      best = std::max(best, score);
      if (token(place) == drawn) own = score;
    }
    return own >= best - 8 * 44 * kUlp;
  }
};

// Each filter's limit falls inside the last pair that it keeps, or between two pairs: far from any rounding.
OP_TEST(filters_keep_exactly_their_survivors) {
  Values logits(1, Ladder::kCount);
  for (int place = 0; place < Ladder::kCount; ++place) logits[0][Ladder::token(place)] = Ladder::logit(place);
  const double total = Ladder::weight_before(Ladder::kCount);
  // A GPU changes its search at 1,024 and at 4,096 candidates.
  for (const int kept : device.target().on_gpu ? std::vector{2, 50, 1024, 1026, 5000} : std::vector{2, 50, 1026}) {
    const double weight = Ladder::weight_before(kept - 1);
    const SamplingOptions filters[] = {
        {.top_k = kept - 1},
        {.top_k = kept},
        {.top_p = static_cast<float>(weight / total)},
        {.top_k = 2 * kept, .top_p = static_cast<float>(weight / Ladder::weight_before(2 * kept))},
        {.min_p = static_cast<float>(std::exp((Ladder::scaled(kept - 1) + Ladder::scaled(kept)) / 2))}};
    const uint64_t keys[] = {Ladder::key_favouring(kept - 1), Ladder::key_favouring(kept), mix_bits(kept)};
    std::vector<Output> outputs;
    for (const SamplingOptions& filter : filters) {
      for (const uint64_t key : keys) {
        Output& output = outputs.emplace_back();
        output.options = filter;
        output.options.temperature = Ladder::kTemperature;
        output.seed = seed_giving(key);
      }
    }
    const StepResult result = sample(device, repeated(logits, static_cast<int>(outputs.size())), outputs);
    for (size_t index = 0; index < outputs.size(); ++index) {
      const int drawn = result.sampled[index].token;
      const bool favours_last = index % std::size(keys) == 0;
      EXPECT_TRUE(favours_last ? drawn == Ladder::token(kept - 1)
                               : Ladder::is_best(drawn, kept, keys[index % std::size(keys)]))
          << kept << " survivors, filter " << index / std::size(keys) << ", key " << index % std::size(keys);
    }
  }
}

}  // namespace
}  // namespace shardwise::op_tests
