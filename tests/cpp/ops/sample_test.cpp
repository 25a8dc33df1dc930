#include <algorithm>
#include <bit>
#include <random>
#include <set>

#include "backend/shortlist.hpp"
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

/// Gives an output of `batch` the mask that `allows` describes.
void add_mask(Batch& batch, Output& output, int vocabulary, FunctionRef<bool(int32_t)> allows) {
  output.mask = batch.mask_words;
  batch.masks.resize(batch.mask_words += ceil_div(vocabulary, kMaskBits));
  for (int32_t token = 0; token < vocabulary; ++token) {
    if (allows(token)) batch.masks[output.mask + token / kMaskBits] |= mask_bit(token);
  }
}

OP_TEST(a_mask_draws_as_if_the_other_logits_were_far_lower) {
  const SamplingOptions kinds[] = {
      {}, {.temperature = 1}, {.temperature = 1, .top_k = 20}, {.temperature = 1, .top_p = 0.9F}};
  for (const int count : {5, 33, 8193, 50021}) {  // A GPU block masks 8,192 at a time.
    SCOPED_TRACE(str_cat(count, " tokens"));
    const int spacings[] = {1, 2, 31, 1000, count};  // Between the tokens that are allowed.
    const auto allows = [&](int row, int token) { return (count - 1 - token) % spacings[row / std::size(kinds)] == 0; };
    const auto logit = [](int row, int token) { return pick(4096, 30, row, token) / 512.0F; };
    const Values logits(std::size(spacings) * std::size(kinds), count, logit);
    const Values lowered(logits.rows, count,
                         [&](int row, int token) { return allows(row, token) ? logit(row, token) : -1e4F; });
    std::vector<Output> outputs(logits.rows);
    for (int row = 0; row < logits.rows; ++row)
      outputs[row] = {.options = kinds[row % std::size(kinds)], .seed = mix_bits(row)};
    std::vector<int32_t> expected;
    for (const Sampled& sampled : sample(device, lowered, outputs).sampled) expected.push_back(sampled.token);

    Batch batch = make_sampling_batch(outputs);
    for (Output& output : batch.outputs) {
      output.wants_logprob = true;
      add_mask(batch, output, count, [&](int32_t token) { return allows(output.row, token); });
    }
    const Device::Scope scope(device);
    const Rows rows = device.input(DType::Float32, logits);
    const StepResult result = device.run(batch, [&](const Step& step) { device.backend().sample(step, rows); });
    for (int row = 0; row < logits.rows; ++row) {
      EXPECT_EQ(result.sampled[row].token, expected[row]) << "row " << row;
      check_log_sum(logits[row], count, result.sampled[row].log_sum);
    }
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

/// All that a step gives for its outputs.
struct Outcome {
  std::vector<int32_t> tokens;
  std::vector<std::pair<int32_t, int32_t>> slots;
  std::vector<float> details;  // What only whole rows give.
};

Outcome outcome_of(Device& device, const Batch& batch, int vocabulary, FunctionRef<void(const Step&)> forward) {
  Outcome outcome;
  const StepResult result = device.run(batch, [&](const Step& step) {
    forward(step);
    for (const SequenceSlot& slot : device.read(step.slots, step.output_count))
      outcome.slots.emplace_back(slot.token, slot.position);
  });
  outcome.details.assign(result.logits, result.logits + batch.copies * vocabulary);
  for (float& logit : outcome.details) logit = std::isnan(logit) ? INFINITY : logit;
  for (size_t index = 0; index < batch.outputs.size(); ++index) {
    const Sampled& sampled = result.sampled[index];
    outcome.tokens.push_back(sampled.token);
    if (!batch.outputs[index].wants_logprob || sampled.token < 0) continue;
    outcome.details.insert(outcome.details.end(), {sampled.logit, sampled.log_sum});
  }
  return outcome;
}

/// Plays one rank after another. Rank r holds the tokens from `edges[r]` to `edges[r + 1]`.
Outcome sample_split(Device& device, const Batch& batch, const Values& logits, const std::vector<int>& edges) {
  const Device::Scope scope(device);
  const StepShape counts = describe(batch);
  const auto ranks = static_cast<int>(edges.size()) - 1;
  const Rows all = device.input(DType::Float32, logits);
  const Rows whole = device.output(DType::Float32, counts.whole_rows, logits.columns);
  const int words = shortlist_words(counts.lists_top_k);
  const Rows lists = device.output(DType::Float32, ranks * logits.rows, words, 0);
  return outcome_of(device, batch, logits.columns, [&](const Step& step) {
    for (int rank = 0; rank < ranks; ++rank) {
      const int first = edges[rank];
      const int width = edges[rank + 1] - first;
      device.backend().shortlist(step, all.columns(first, width), first, lists.rows(rank * logits.rows, logits.rows),
                                 whole.columns(first, width));
    }
    device.backend().sample_gathered(step, lists, whole);
  });
}

/// Returns the tokens.
std::vector<int32_t> expect_split_equals_whole(Device& device, const Batch& batch, const Values& logits,
                                               const std::vector<int>& edges) {
  EXPECT_LT(batch.whole_rows(), logits.rows);
  const Device::Scope scope(device);
  const Outcome split = sample_split(device, batch, logits, edges);
  const Rows rows = device.input(DType::Float32, logits);
  const Outcome whole =
      outcome_of(device, batch, logits.columns, [&](const Step& step) { device.backend().sample(step, rows); });
  EXPECT_EQ(split.tokens, whole.tokens);
  EXPECT_EQ(split.slots, whole.slots);
  EXPECT_TRUE(split.details == whole.details);
  return whole.tokens;
}

/// A step of random options, rules and logits, and a random split of its vocabulary.
class RandomStep {
 public:
  static constexpr int kOutputs = 32;

  RandomStep(uint64_t seed, int vocabulary, bool has_top_k) : logits(kOutputs, vocabulary), random_(seed) {
    const int ranks = 2 + below(15);
    for (int rank = 1; rank < ranks; ++rank)
      edges.push_back(below(4) == 0 ? edges.back() : below(vocabulary) / kTile * kTile);
    edges.push_back(vocabulary);
    std::ranges::sort(edges);

    batch = make_sampling_batch(std::vector<Output>(kOutputs));
    for (Output& output : batch.outputs) {
      fill(logits[output.row]);
      batch.rows[output.row].token = likely_token(output);
      batch.rows[output.row].position = below(kPageTokens);
      choose_options(output, has_top_k);
      if (below(2) == 0) add_rules(output);
      if (const int share = one_of({0, 0, 0, 2, 50, 3000}); share > 0 && seed % 2 == 0)
        add_mask(batch, output, vocabulary, [&](int32_t) { return below(share) == 0; });
      if (output.row % 5 == 1 && seed % 3 != 0) ask_for_whole_row(output);
    }
  }

  Values logits;
  Batch batch;
  std::vector<int> edges{0};

 private:
  int below(int count) { return static_cast<int>(random_() % count); }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(static_cast<int>(values.size()))];
  }

  /// Few levels make heavy ties, and so does a cap. A few tokens stand out, so that ties lie below the top too.
  void fill(float* row) {
    const int levels = one_of({1, 3, 200, 1 << 22});
    const float cap = one_of({3.0F, 100.0F});
    for (int token = 0; token < logits.columns; ++token) row[token] = std::min(below(levels) * 8.0F / levels - 4, cap);
    for (int left = one_of({0, 3, 40}); left > 0; --left) row[below(logits.columns)] = 4 + below(8) / 2.0F;
    if (below(30) == 0) row[below(logits.columns)] = one_of({NAN, INFINITY, -INFINITY});
  }

  /// The best of a few hundred, so that rules about it change the result.
  int32_t likely_token(const Output& output) {
    const float* row = logits[output.row];
    const int first = below(logits.columns);
    return static_cast<int32_t>(std::max_element(row + first, row + std::min(first + 300, logits.columns)) - row);
  }

  void choose_options(Output& output, bool has_top_k) {
    output.seed = random_();
    output.options.temperature = one_of({0.0F, 1e-20F, 0.3F, 1.0F, 1.0F, 50.0F});
    if (!has_top_k || below(4) == 0) return;
    output.options.top_k = one_of({1, 2, 7, 50, kMaxShortlistTopK});
    output.options.top_p = one_of({0.0F, 0.1F, 0.5F, 0.9F, 1.0F, 1.0F});
    output.options.min_p = one_of({0.0F, 0.0F, 0.05F, 1.0F});
  }

  void ask_for_whole_row(Output& output) {
    const int reason = below(5);
    if (reason == 0 && batch.copies < 2) output.copy_to = batch.copies++;
    if (reason == 1) output.given_token = below(logits.columns);
    if (reason == 2) output.options = {.temperature = 1, .top_p = 0.8F};
    if (reason == 3) output.options = {.temperature = 1, .top_k = kMaxShortlistTopK + 1};
    output.wants_logprob = reason == 4;
  }

  /// Appends the ids, and then a word for each from each of `columns`.
  Range append(const std::set<int32_t>& ids, auto... columns) {
    std::vector<int32_t>& words = batch.rule_words;
    const auto begin = static_cast<int>(words.size());
    words.insert(words.end(), ids.begin(), ids.end());
    (std::generate_n(std::back_inserter(words), ids.size(), columns), ...);
    return {begin, begin + static_cast<int>(ids.size())};
  }

  void add_rules(Output& output) {
    const auto some_ids = [&] {
      std::set<int32_t> ids;
      for (int left = below(12); left > 0; --left) ids.insert(likely_token(output));
      return ids;
    };
    const auto follows = [&] { return one_of({kAnyToken, batch.rows[output.row].token, 0}); };
    const auto bias = [&] { return std::bit_cast<int32_t>(one_of({-100.0F, 0.0F, 0.5F, 6.0F})); };
    output.options.repetition_penalty = one_of({0.5F, 1.0F, 1.3F, 1.3F, 1.2e-38F});  // The last overflows.
    output.options.frequency_penalty = one_of({0.0F, 0.7F});
    output.options.presence_penalty = one_of({0.0F, -2.0F});
    output.counts_own_token = below(2) == 0;
    output.biased = append(some_ids(), follows, bias);
    output.penalised = append(some_ids());
    output.additive = append(some_ids(), [&] { return below(3); }, bias);
    std::set<int32_t> banned = some_ids();
    if (below(2) == 0) banned.insert(kOwnToken);
    const bool bans_most = logits.columns < 100 && below(3) == 0;
    for (int token = bans_most ? one_of({0, 3}) : logits.columns; token < logits.columns; ++token) banned.insert(token);
    output.banned = append(banned, [&] { return bans_most ? kAnyToken : follows(); });
  }

  std::mt19937_64 random_;
};

OP_TEST(shortlists_give_the_tokens_of_whole_rows) {
  if (device.target().dtype != DType::Float32) return;  // Logits are float32 in any case.
  std::set<int32_t> seen;
  uint64_t seed = device.target().reproducible ? 1000 : 0;
  // A GPU block takes 16,384 columns at a time, and changes its search at 1,024 and at 4,096 candidates.
  for (const auto& [vocabulary, steps] : {std::pair{5, 6}, {90, 24}, {1003, 24}, {9001, 4}, {50021, 2}}) {
    for (int step = 0; step < steps; ++step, ++seed) {
      SCOPED_TRACE(str_cat("seed ", seed, ", ", vocabulary, " tokens"));
      const RandomStep random(seed, vocabulary, step % 4 != 1);
      for (const int32_t token : expect_split_equals_whole(device, random.batch, random.logits, random.edges))
        seen.insert(token);
    }
  }
  EXPECT_TRUE(seen.contains(kNoToken) && seen.contains(kAllBanned) && seen.size() > 500);
}

// Each logit cancels its token's noise, so only rounding tells the scores apart. That depends on the largest logit,
// which another rank holds.
OP_TEST(shortlists_keep_the_tokens_that_only_rounding_separates) {
  constexpr int kCount = 64;
  constexpr float kTemperature = 0.7F;
  Values logits(64, kCount, [](int, int) { return -100.0F; });
  std::vector<Output> outputs(logits.rows, {.options = {.temperature = kTemperature}});
  for (int row = 0; row < logits.rows; ++row) {
    outputs[row].seed = seed_giving(mix_bits(row));
    const auto level = [&](int token, double score) {
      const double uniform = static_cast<double>(derive_key(mix_bits(row), token) | 1) * 0x1p-64;
      logits[row][token] = static_cast<float>(kTemperature * (score + std::log(-std::log1p(-uniform))));
    };
    for (const int token : {16, 17, 18, 24, 30}) level(token, 0);  // The first three belong to one thread of a GPU.
    for (int token = 32; token < kCount; ++token) level(token, -0.01 * token);
  }
  const std::vector tokens =
      expect_split_equals_whole(device, make_sampling_batch(outputs), logits, {0, 16, 32, kCount});
  EXPECT_EQ(std::set(tokens.begin(), tokens.end()), (std::set{16, 17, 18, 24, 30}));
}

TEST(Batch, GathersAPowerOfTwoOfWholeRowsAndNoMoreThanItsOutputs) {
  Batch batch =
      make_sampling_batch(std::vector<Output>(6, {.options = {.temperature = 1, .top_k = 50, .top_p = 0.9F}}));
  std::vector<int> rows{batch.size().whole_rows};
  EXPECT_TRUE(describe(batch).lists_top_k);
  for (Output& output : batch.outputs) {
    output.options.top_k = 0;
    rows.push_back(batch.size().whole_rows);
  }
  EXPECT_EQ(rows, (std::vector{0, 1, 2, 4, 4, 6, 6}));
  EXPECT_FALSE(describe(batch).lists_top_k);
}

}  // namespace
}  // namespace shardwise::op_tests
