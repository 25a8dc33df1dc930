#pragma once

// Sampling from logits whose columns are split between ranks. Each rank lists the few of its tokens that can be chosen
// or that top-k and top-p must count. Rank 0 then chooses from the lists what it would have chosen from the whole row.
//
// A token's score depends on the largest logit of all ranks, but only through rounding: the difference between two
// scores does not. So a rank scores against a logit of its own, and lists all that come within a margin of its best.
//
// A `Team` is the threads that work on one output: a block on a GPU, and one thread on the CPU. It has worker(),
// workers() and sync(), the reductions max(), sum() and best(), and claim(), which increments a shared counter.

#include <cfloat>

#include "backend/batch.hpp"
#include "backend/collective_plan.hpp"
#include "core/rows.hpp"

namespace shardwise {

/// The start of one rank's row of words for one output. Its entries follow, in the order of TopLogit::precedes.
struct Shortlist {
  int32_t count = 0;
  int32_t unlisted = 0;       // Tokens with the last entry's logit. They cannot win, but top-k and top-p count them.
  float largest = -INFINITY;  // Of the rank's logits, after penalties and bans.
  int32_t not_finite = 0;     // Whether the logits held NaN or infinity before those.

  SHARDWISE_SHARED TopLogit* entries() { return reinterpret_cast<TopLogit*>(this + 1); }
  SHARDWISE_SHARED const TopLogit* entries() const { return reinterpret_cast<const TopLogit*>(this + 1); }
  SHARDWISE_SHARED uint64_t tokens_of(int entry) const { return entry == count - 1 ? 1 + unlisted : 1; }
};

/// A winner's score and its scaled logit are below 48 in size, so rounding moves two scores apart by less than 2^-15.
inline constexpr float kScoreMargin = 0x1p-13F;

/// With Gumbel noise, n more tokens come within a margin m of the best with a chance of at most m^n, whatever their
/// logits. So a list without top-k lacks room once in 2^78 draws.
inline constexpr int kNearBestEntries = 6;
inline constexpr int kTopKEntries = kMaxShortlistTopK + kNearBestEntries;

SHARDWISE_SHARED constexpr int shortlist_capacity(bool has_top_k) {
  return has_top_k ? kTopKEntries : kNearBestEntries;
}

SHARDWISE_SHARED constexpr int shortlist_words(bool has_top_k) {
  return static_cast<int>((sizeof(Shortlist) + sizeof(TopLogit) * shortlist_capacity(has_top_k)) / sizeof(int32_t));
}

static_assert(shortlist_words(false) % 4 == 0 && shortlist_words(true) % 4 == 0 &&
              shortlist_words(true) <= kMaxGatheredWords);

/// A list's entries as they are found. It has no initialisers, so that it can lie in a GPU's shared memory.
struct ShortlistDraft {
  int32_t count;
  int32_t tokens[kTopKEntries];
  float logits[kTopKEntries];
};

/// Writes one rank's list for one output, once the back end has applied the penalties and searched its logits.
template <class Team>
struct ShortlistWriter {
  Team team;
  const SamplingOptions& options;
  NoiseKey noise_key;
  int32_t first_token;  // That of column 0.
  TopLogit best;        // Its logit is minus infinity if the rank has no token left.
  float kth;            // With top-k: the k-th largest logit, or minus infinity if there are fewer.
  ShortlistDraft& draft;

  /// `logits.for_each(visit)` gives this worker's share as (logit, column). With top-k it may skip those below `kth`.
  template <class Logits>
  SHARDWISE_SHARED void write(const Logits& logits, Shortlist& list) const {
    const bool has_best = fabsf(best.logit) <= FLT_MAX;
    if (options.temperature == 0 || !has_best) {
      if (team.worker() != 0) return;
      list = {.count = has_best ? 1 : 0, .largest = best.logit};
      list.entries()[0] = best;
      return;
    }
    if (team.worker() == 0) draft.count = 0;
    team.sync();
    const int candidates = team.sum(fill_draft(logits));
    team.sync();
    const int count = min_of(draft.count, shortlist_capacity(options.has_top_k()));
    if (team.worker() == 0) list = {count, options.has_top_k() ? candidates - count : 0, best.logit};
    for (int i = team.worker(); i < count; i += team.workers()) {
      const TopLogit entry{draft.tokens[i], draft.logits[i]};
      int place = 0;
      for (int j = 0; j < count; ++j) place += TopLogit{draft.tokens[j], draft.logits[j]}.precedes(entry) ? 1 : 0;
      list.entries()[place] = entry;
    }
  }

  /// Logits above `pivot` are all listed. Those from `lowest` to `pivot` are listed only if they score near the best.
  SHARDWISE_SHARED float pivot() const { return options.has_top_k() ? kth : best.logit; }
  SHARDWISE_SHARED float lowest() const { return options.has_top_k() ? fmaxf(kth, -FLT_MAX) : -FLT_MAX; }

  /// A token's score beside the pivot, or minus infinity if that is below `floor`.
  SHARDWISE_SHARED float score(TopLogit entry, float floor) const {
    Choice choice{floor};
    choice.offer_with_noise((entry.logit - pivot()) / options.temperature, entry.token, noise_key);
    return choice.token == entry.token ? choice.score : -INFINITY;
  }

  SHARDWISE_SHARED void add(TopLogit entry) const {
    const int place = team.claim(draft.count);
    if (place >= shortlist_capacity(options.has_top_k())) return;
    draft.tokens[place] = entry.token;
    draft.logits[place] = entry.logit;
  }

  /// Returns how many of this worker's logits reach `lowest`.
  template <class Logits>
  SHARDWISE_SHARED int fill_draft(const Logits& logits) const {
    // A good first score spares most tokens their noise.
    const float known = options.has_top_k() ? -INFINITY : score(best, -INFINITY);
    int candidates = 0;
    TopLogit leader;
    float first = -INFINITY;
    float second = -INFINITY;
    logits.for_each([&](float logit, int32_t column) {
      if (!(logit >= lowest())) return;
      ++candidates;
      const TopLogit entry{first_token + column, logit};
      if (logit > pivot()) return add(entry);
      const float own = score(entry, max_of(known, first) - kScoreMargin);
      second = max_of(second, min_of(first, own));
      if (own > first) leader = entry;
      first = max_of(first, own);
    });
    const float floor = fmaxf(team.max(first) - kScoreMargin, -FLT_MAX);
    if (second >= floor) {  // Rare: this worker has several near the best, and has kept only one.
      logits.for_each([&](float logit, int32_t column) {
        const TopLogit entry{first_token + column, logit};
        if (logit >= lowest() && logit <= pivot() && score(entry, floor) >= floor) add(entry);
      });
    } else if (first >= floor) {
      add(leader);
    }
    return candidates;
  }
};

/// Chooses one output's token from every rank's list.
template <class Team>
struct ShortlistChooser {
  Team team;
  const Output& output;
  Rows lists;  // One for each rank.

  SHARDWISE_SHARED int32_t choose(NoiseKey noise_key) const {
    Choice best;
    bool is_finite = true;
    for (int rank = 0; rank < lists.count; ++rank) {
      is_finite = is_finite && list(rank).not_finite == 0;
      best.offer(list(rank).largest, list(rank).entries()[0].token);  // That is the best token, if it is greedy.
    }
    if (!is_finite) return kNoToken;
    if (output.changes_logits() && !can_choose(best.score)) return failure_of(best.score);
    const SamplingOptions& options = output.options;
    if (options.temperature == 0) return best.token;

    const float threshold = fmaxf(filter(best.score), min_p_threshold(options, best.score));
    Choice choice;
    for_each([&](TopLogit entry, uint64_t) {
      if (entry.logit < threshold) return;
      choice.offer_with_noise((entry.logit - best.score) / options.temperature, entry.token, noise_key);
    });
    return team.best(choice).token;
  }

  SHARDWISE_SHARED const Shortlist& list(int rank) const {
    return *reinterpret_cast<const Shortlist*>(lists.row<int32_t>(rank));
  }

  /// Calls `visit` with this worker's share of the entries, and with the number of tokens that each stands for.
  template <class Visitor>
  SHARDWISE_SHARED void for_each(Visitor visit) const {
    const int capacity = shortlist_capacity(output.options.has_top_k());
    for (int i = team.worker(); i < lists.count * capacity; i += team.workers()) {
      const Shortlist& own = list(i / capacity);
      if (i % capacity < own.count) visit(own.entries()[i % capacity], own.tokens_of(i % capacity));
    }
  }

  /// Whether the tokens at or above `threshold` have `needed` together.
  template <class Weigh>
  SHARDWISE_SHARED bool reach(float threshold, uint64_t needed, Weigh weigh) const {
    uint64_t sum = 0;
    for (int rank = 0; rank < lists.count; ++rank) {
      const Shortlist& own = list(rank);
      for (int i = 0; i < own.count && own.entries()[i].logit >= threshold; ++i) {
        sum += weigh(own.entries()[i].logit) * own.tokens_of(i);
        if (sum >= needed) return true;
      }
    }
    return false;
  }

  /// The largest logit above `floor` at which the tokens reach `needed`, or else `floor`.
  template <class Weigh>
  SHARDWISE_SHARED float raise(float floor, uint64_t needed, Weigh weigh) const {
    for_each([&](TopLogit entry, uint64_t) {
      if (entry.logit > floor && reach(entry.logit, needed, weigh)) floor = entry.logit;
    });
    return team.max(floor);
  }

  /// The lowest logit that top-k and top-p keep.
  SHARDWISE_SHARED float filter(float largest) const {
    const SamplingOptions& options = output.options;
    if (!options.has_top_k()) return -INFINITY;
    const float kth = raise(-INFINITY, options.top_k, [](float) { return uint64_t{1}; });
    if (options.top_p >= 1) return kth;
    const auto weigh = [&](float logit) { return fixed_weight((logit - largest) / options.temperature); };
    uint64_t total = 0;
    for_each([&](TopLogit entry, uint64_t tokens) { total += entry.logit >= kth ? weigh(entry.logit) * tokens : 0; });
    return raise(kth, nucleus_weight(team.sum(total), options.top_p), weigh);
  }
};

/// One output's lists, out of those that Collective::gather has brought together.
SHARDWISE_SHARED Rows lists_of_output(Rows all, int outputs, int index) {
  return {all.at(index, 0), all.dtype, all.count / outputs, all.width, all.stride * outputs};
}

}  // namespace shardwise
