#pragma once

// What a sampler does, and the arithmetic that the CPU's and the GPU's share.
//
// In order: sequence bias, repetition penalty, additive terms (logit bias, frequency and presence penalties), banned
// and masked tokens, temperature, top-k, top-p, min-p. Each filter comes down to a threshold on the logit, so equal
// logits are kept or dropped together. The token is the survivor with the largest logit plus Gumbel noise. The noise is
// a hash of the seed, the position and the token id, so a draw does not depend on the batch, the ranks or the order of
// the search.

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "core/arithmetic.hpp"

namespace shardwise {

struct SamplingOptions {
  float temperature = 0;  // 0 takes the largest logit, and the lowest id among equals.
  int top_k = 0;          // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;  // Taken off a token's logit for each time that it has been generated.
  float presence_penalty = 0;   // Taken off once.

  SHARDWISE_SHARED bool counts_tokens() const { return frequency_penalty != 0 || presence_penalty != 0; }
  SHARDWISE_SHARED bool has_top_k() const { return temperature > 0 && top_k > 0; }
};

inline constexpr int kMaxShortlistTopK = 64;  // See backend/shortlist.hpp.

inline constexpr int32_t kNoToken = -1;
inline constexpr int32_t kAllBanned = -2;  // What a row gives if no token is left to choose.

/// Whether a row's largest logit, after penalties and bans, allows a choice. An extreme penalty can overflow.
SHARDWISE_SHARED bool can_choose(float largest) { return fabsf(largest) < FLT_MAX; }
SHARDWISE_SHARED int32_t failure_of(float largest) { return largest < 0 ? kAllBanned : kNoToken; }

// The host may queue a step before it knows a row's own token. So a bias or a ban that depends on that token is listed
// with the token that it must follow, and the sampler compares.
inline constexpr int32_t kAnyToken = -1;  // As the token to follow.
inline constexpr int32_t kOwnToken = -1;  // As the token to ban.

// A mask has a bit for each token of the vocabulary, which is set if the token may be chosen.
inline constexpr int kMaskBits = 32;  // In each of its words.
inline constexpr int kNoMask = -1;
SHARDWISE_SHARED uint32_t mask_bit(int32_t token) { return 1U << static_cast<uint32_t>(token) % kMaskBits; }
SHARDWISE_SHARED bool mask_allows(const uint32_t* mask, int32_t token) {
  return (mask[static_cast<uint32_t>(token) / kMaskBits] & mask_bit(token)) != 0;
}

/// A row of the batch whose logits are wanted, and what to do with them.
struct Output {
  int row = 0;
  int copy_to = -1;  // Row of StepResult::logits that receives the untouched logits, or -1.
  Range top;         // Entries of StepResult::top_logits that receive the largest untouched logits, in any order.
  bool wants_logprob = false;
  SamplingOptions options;
  uint64_t seed = 0;  // Of its sequence.
  // Ranges of the step's rule words.
  Range biased;  // Sorted ids, which may repeat. As many tokens to follow come next, and then the bits of the biases.
  Range penalised;                 // Rising ids. The row's own token is penalised too.
  Range banned;                    // Ids. As many tokens to follow come next.
  Range additive;                  // Rising ids. As many counts of them follow, and then the bits of as many biases.
  bool counts_own_token = false;   // The row's own token was generated, and is not in those counts yet.
  int32_t given_token = kNoToken;  // Is scored, in place of choosing one.
  int mask = kNoMask;              // Where its mask starts among the words of the step's.

  SHARDWISE_SHARED bool changes_logits() const {
    return options.repetition_penalty != 1 || biased.size() > 0 || banned.size() > 0 || additive.size() > 0 ||
           counts_own_token || mask != kNoMask;
  }

  /// Whether ranks must gather its logits, because their shortlists would not be enough.
  SHARDWISE_SHARED bool needs_whole_row() const {
    constexpr float kHottest = 1e36F;  // Above it, a token can win though its distance to the largest logit overflows.
    if (copy_to >= 0 || top.size() > 0 || wants_logprob || given_token != kNoToken) return true;
    if (options.has_top_k()) return options.top_k > kMaxShortlistTopK;
    return options.temperature > 0 && (options.top_p < 1 || options.min_p > 0 || options.temperature > kHottest);
  }
};

struct Sampled {
  int32_t token = kNoToken;  // That is, the logits held NaN or infinity.
  // The rest holds only if the output wants a logprob.
  float logit = 0;    // The token's, before any penalty or bias.
  float log_sum = 0;  // log(sum(exp(logits)))
};

struct TopLogit {
  int32_t token = 0;
  float logit = 0;

  /// Larger logits come first, and the lowest id among equals.
  SHARDWISE_SHARED bool precedes(const TopLogit& other) const {
    return logit > other.logit || (logit == other.logit && token < other.token);
  }
};

SHARDWISE_SHARED uint64_t mix_bits(uint64_t bits) {  // The SplitMix64 finaliser.
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

/// Derives an independent stream of bits from a key and an index.
SHARDWISE_SHARED uint64_t derive_key(uint64_t key, uint64_t index) {
  return mix_bits(key + (index + 1) * 0x9e3779b97f4a7c15ULL);
}

/// The token of each column of logits. Only a drafter's head may lack some.
struct TokenMap {
  const float* ids = nullptr;
  uint32_t count = 0;

  /// A launch that is stuck half-way may bring any column.
  SHARDWISE_SHARED int32_t operator()(int32_t column) const {
    return ids == nullptr ? column : static_cast<int32_t>(ids[min_of(static_cast<uint32_t>(column), count - 1)]);
  }
};

/// The noise of one position. A drafter that draws with the same tends to choose the same token.
struct NoiseKey {
  uint64_t key = 0;
  TokenMap token_of;

  SHARDWISE_SHARED uint64_t bits(int32_t column) const {
    return derive_key(key, static_cast<uint64_t>(token_of(column)));
  }
};

SHARDWISE_SHARED float penalise(float logit, float penalty) { return logit < 0 ? logit * penalty : logit / penalty; }

/// Where `token` stands among the rising ids `among` of the rule words, or -1.
SHARDWISE_SHARED int find_token(Range among, const int32_t* rule_words, int32_t token) {
  while (among.size() > 1) {
    const int middle = among.begin + among.size() / 2;
    (rule_words[middle] <= token ? among.begin : among.end) = middle;
  }
  return among.size() == 1 && rule_words[among.begin] == token ? among.begin : -1;
}

/// An output's penalties, biases, bans and mask.
struct LogitProcessor {
  const Output& output;
  const int32_t* rule_words;
  float* raw_logits;  // Scratch, with an entry for each rule word.
  const uint32_t* masks;
  int32_t own_token;  // That of the output's row.

  /// Applies them to the logits of `tokens`. Worker `worker` of `workers` does its share, and calls `sync` between
  /// stages.
  template <class Sync>
  SHARDWISE_SHARED void apply(float* logits, Range tokens, int worker, int workers, Sync sync) const {
    const auto change = [&](int32_t token, auto changed) {
      if (tokens.contains(token)) logits[token - tokens.begin] = changed(logits[token - tokens.begin]);
    };
    if (output.biased.size() > 0) {
      for (int i = output.biased.begin + worker; i < output.biased.end; i += workers) {
        if (i > output.biased.begin && rule_words[i - 1] == rule_words[i]) continue;
        change(rule_words[i], [&](float logit) { return logit + sequence_bias(i); });
      }
      sync();
    }
    const auto penalised = [&](float logit) { return penalise(logit, output.options.repetition_penalty); };
    if (worker == 0) change(own_token, penalised);
    for (int i = output.penalised.begin + worker; i < output.penalised.end; i += workers) {
      if (rule_words[i] != own_token) change(rule_words[i], penalised);
    }
    sync();
    const auto add_term = [&](int32_t token, int place) {
      change(token, [&](float logit) { return logit + additive_term(token, place); });
    };
    if (worker == 0) add_term(own_token, find_token(output.additive, rule_words, own_token));
    for (int i = output.additive.begin + worker; i < output.additive.end; i += workers) {
      if (rule_words[i] != own_token) add_term(rule_words[i], i);
    }
    sync();
    for (int i = output.banned.begin + worker; i < output.banned.end; i += workers) {
      const int32_t token = rule_words[i] == kOwnToken ? own_token : rule_words[i];
      if (applies(output.banned, i) && tokens.contains(token)) logits[token - tokens.begin] = -INFINITY;
    }
    if (output.mask != kNoMask) apply_mask(logits, tokens, worker, workers);
    sync();
  }

  SHARDWISE_SHARED void apply_mask(float* logits, Range tokens, int worker, int workers) const {
    constexpr int kAhead = 8;  // Loads in flight on a GPU, which would not move them before a store.
    for (int first = worker; first < tokens.size(); first += kAhead * workers) {
      bool is_masked[kAhead];
      for (int i = 0; i < kAhead; ++i) {
        const int column = first + i * workers;
        is_masked[i] = column < tokens.size() && !mask_allows(masks + output.mask, tokens.begin + column);
      }
      for (int i = 0; i < kAhead; ++i) {
        if (is_masked[i]) logits[first + i * workers] = -INFINITY;
      }
    }
  }

  /// Whether an entry of `biased` or `banned` holds after the row's own token.
  SHARDWISE_SHARED bool applies(Range list, int place) const {
    const int32_t follows = rule_words[place + list.size()];
    return follows == kAnyToken || follows == own_token;
  }

  /// The sum of the biases of the token whose entries start at `first`.
  SHARDWISE_SHARED float sequence_bias(int first) const {
    float sum = 0;
    for (int i = first; i < output.biased.end && rule_words[i] == rule_words[first]; ++i) {
      if (applies(output.biased, i)) sum += as_float(rule_words[i + 2 * output.biased.size()]);
    }
    return sum;
  }

  SHARDWISE_SHARED static float as_float(int32_t bits) {
    float value = 0;
    memcpy(&value, &bits, sizeof(value));
    return value;
  }

  /// Before apply(), on a whole row: keeps the logits that it will raise or lower, since taking a penalty off again
  /// would round. Returns that of the row's own token. All workers must be done before any goes on.
  SHARDWISE_SHARED float keep_raw(const float* logits, int worker, int workers) const {
    for (const Range list : {output.biased, output.penalised, output.additive}) {
      for (int i = list.begin + worker; i < list.end; i += workers) raw_logits[i] = logits[rule_words[i]];
    }
    return logits[own_token];
  }

  /// The logit that a token had then, given what keep_raw() returned and the one that it has now.
  SHARDWISE_SHARED float raw_logit(int32_t token, float own_raw, float changed) const {
    for (const Range list : {output.biased, output.penalised, output.additive}) {
      if (const int place = find_token(list, rule_words, token); place >= 0) return raw_logits[place];
    }
    return token == own_token ? own_raw : changed;
  }

  /// `place` is as find_token gives it.
  SHARDWISE_SHARED float additive_term(int32_t token, int place) const {
    int count = output.counts_own_token && token == own_token ? 1 : 0;
    float bias = 0;
    if (place >= 0) {
      count += rule_words[place + output.additive.size()];
      bias = as_float(rule_words[place + 2 * output.additive.size()]);
    }
    const SamplingOptions& options = output.options;
    return count == 0 ? bias
                      : bias - fmaf(options.frequency_penalty, static_cast<float>(count), options.presence_penalty);
  }
};

/// A token's weight beside the likeliest one's, in fixed point so that sums do not depend on their order.
/// `scaled` is (logit - largest) / temperature. 2^24 such weights fit in 64 bits.
SHARDWISE_SHARED uint64_t fixed_weight(float scaled) { return static_cast<uint64_t>(expf(scaled) * 0x1p39F); }

/// The weight that top-p's survivors must reach together.
SHARDWISE_SHARED uint64_t nucleus_weight(uint64_t total, float top_p) {
  const auto weight = static_cast<uint64_t>(static_cast<double>(total) * top_p);
  return min_of(max_of<uint64_t>(weight, 1), total);
}

/// The smallest logit that min-p keeps.
SHARDWISE_SHARED float min_p_threshold(const SamplingOptions& options, float largest) {
  return options.min_p > 0 ? largest + options.temperature * logf(options.min_p) : -INFINITY;
}

/// The best of the tokens offered so far.
struct Choice {
  float score = -INFINITY;
  int32_t token = INT32_MAX;

  SHARDWISE_SHARED void offer(float other_score, int32_t other_token) {
    if (other_score > score || (other_score == score && other_token < token)) {
      score = other_score;
      token = other_token;
    }
  }

  /// Offers `scaled` plus the token's Gumbel noise.
  SHARDWISE_SHARED void offer_with_noise(float scaled, int32_t other_token, NoiseKey noise_key) {
    const uint64_t bits = noise_key.bits(other_token) | 1;
#ifdef __CUDA_ARCH__
    const int zeros = __clzll(static_cast<long long>(bits));
#else
    const int zeros = __builtin_clzll(bits);
#endif
    // The noise is below (zeros + 1) ln 2, which rules out most tokens without taking a logarithm.
    if (scaled + 0.7F * static_cast<float>(zeros + 1) < score) return;
    const float uniform = min_of(static_cast<float>(bits) * 0x1p-64F, 1 - 0x1p-24F);
    offer(scaled - logf(-log1pf(-uniform)), other_token);
  }
};

}  // namespace shardwise
