#pragma once

// What the scheduler's tests run in place of a model and its cache.

#include <array>
#include <numeric>
#include <vector>

#include "runtime/scheduler.hpp"

namespace shardwise {

/// A model whose next token is a hash of the tokens that it finds in the sequence's pages, in each group's window, and
/// of its recurrent state: each page of that holds hashes of all tokens up to each of the last few.
class HashModel {
 public:
  explicit HashModel(std::vector<int> windows = {0}, int state_pages = 0, int vocabulary = 131)
      : windows_(std::move(windows)), state_pages_(state_pages), vocabulary_(vocabulary) {}

  std::vector<Sampled> run(const Batch& batch) {
    const auto groups = static_cast<int>(windows_.size());
    const auto slot = [&](const BatchRow& row, int position, int group) -> int32_t& {
      return cache_.at(
          batch.pages.at((row.page_table + position / kPageTokens) * groups + group))[position % kPageTokens];
    };
    const auto state = [&](const BatchRow& row, int position, int page) -> int32_t& {
      return cache_.at(batch.pages.at(row.state_pages + page))[position % kMaxLoggedTokens];
    };
    for (const auto& [from, to] : batch.page_copies) cache_.at(to) = cache_.at(from);
    rows = batch.rows;
    for (BatchRow& row : rows) static_cast<RowToken&>(row) = propose(row, slots.data());
    for (const ImageRows& part : batch.images) {
      for (int row = part.rows.begin; row < part.rows.end; ++row)
        rows[row].token = static_cast<int32_t>(*part.features);
      cut_images += static_cast<int>(part.features.get()[1]) != part.rows.size() ? 1 : 0;
    }
    for (const BatchRow& row : rows) {
      for (int group = 0; group < groups; ++group) slot(row, row.position, group) = entry(row.token, group);
      for (int page = 0; page < state_pages_; ++page)
        state(row, row.position, page) =
            folded(row.position > 0 ? state(row, row.position - 1, page) : page, row.token);
    }
    slots.assign(batch.slots(), {});
    std::vector<Sampled> sampled(batch.slots());
    for (size_t index = 0; index < batch.outputs.size(); ++index) {
      const BatchRow& row = rows[batch.outputs[index].row];
      sampled[index].token = next(
          row.position + 1, [&](int position, int group) { return slot(row, position, group); },
          [&](int page) { return state(row, row.position, page); });
      slots[index] = {sampled[index].token, row.position + 1};
    }
    return sampled;
  }

  /// Each of its rows counts as a token beyond the vocabulary, and says how many are left.
  static Image image(int number, int tokens, const ModelSpec& spec) {
    const auto features = std::make_shared<std::vector<float>>(tokens * padded(spec.hidden), 500 + number);
    for (int row = 0; row < tokens; ++row)
      (*features)[row * padded(spec.hidden) + 1] = static_cast<float>(tokens - row);
    return {.digest = std::to_string(number), .tokens = tokens, .features = features};
  }

  int cut_images = 0;  // Steps that have ended inside one.

  // Of the last step.
  std::vector<BatchRow> rows;
  std::vector<SequenceSlot> slots;

  /// What it generates with no cache.
  std::vector<int32_t> alone(const RequestSpec& spec) const {
    std::vector<int32_t> history = spec.prompt;
    for (const auto& [first, image] : spec.images)
      std::fill_n(history.begin() + first, image.tokens, static_cast<int32_t>(image.features->front()));
    for (int count = 0; count < *spec.max_new_tokens; ++count) {
      history.push_back(next(
          static_cast<int>(history.size()), [&](int position, int group) { return entry(history[position], group); },
          [&](int page) { return std::accumulate(history.begin(), history.end(), page, folded); }));
      if (history.back() == spec.end_tokens.front()) break;
    }
    return {history.begin() + std::ssize(spec.prompt), history.end()};
  }

 private:
  static int32_t entry(int32_t token, int group) { return token + 1000 * (group + 1); }

  static int32_t folded(int32_t state, int32_t token) { return static_cast<int32_t>(derive_key(state, token) >> 33); }

  int32_t next(int length, auto read, auto read_state) const {
    uint64_t key = 0;
    for (int page = 0; page < state_pages_; ++page) key = derive_key(key, read_state(page));
    for (int group = 0; group < std::ssize(windows_); ++group) {
      const int first = windows_[group] > 0 ? std::max(length - windows_[group], 0) : 0;
      for (int position = first; position < length; ++position) key = derive_key(key, read(position, group));
    }
    return static_cast<int32_t>(key % vocabulary_);
  }

  std::vector<int> windows_;
  int state_pages_;
  int vocabulary_;
  std::vector<std::array<int32_t, kPageTokens>> cache_{1024};
};

/// A cache that always grows, up to `pages`.
inline CacheManager cache_of(int step_tokens, int pages, std::vector<int> windows = {0}, int growth_limit = 2,
                             int state_pages = 0, int draft_reach = 0) {
  return {{std::move(windows), step_tokens, state_pages, draft_reach},
          PagePool(pages, growth_limit, [](int) { return true; })};
}

/// The windows of the groups for a seed: none, some or all have one.
inline std::vector<int> windows_for(uint64_t seed) {
  const std::vector<int> kinds[] = {{0}, {1, 0}, {70, 70, 0}, {64}, {0, 9, 130}};
  return kinds[seed % std::size(kinds)];
}

/// Each call draws a number from 1 to its limit.
inline auto draws_for(uint64_t seed) {
  return [seed, draw = 0](int limit) mutable { return 1 + static_cast<int>(derive_key(seed, draw++) % limit); };
}

}  // namespace shardwise
