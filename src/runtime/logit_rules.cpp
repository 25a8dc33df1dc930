#include "runtime/logit_rules.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <span>

namespace shardwise {
namespace {

/// Appends one column of words after another, each with a word for every entry. Returns where the first lies.
template <class Entries, class... Columns>
Range append_columns(std::vector<int32_t>& rule_words, const Entries& entries, Columns... columns) {
  const auto begin = static_cast<int>(rule_words.size());
  rule_words.resize(rule_words.size() + entries.size() * sizeof...(columns));
  auto next = rule_words.begin() + begin;
  ((next = std::ranges::transform(entries, next, columns).out), ...);
  return {begin, begin + static_cast<int>(entries.size())};
}

bool ends_with(std::span<const int32_t> tokens, std::span<const int32_t> end) {
  return end.size() <= tokens.size() && std::ranges::equal(tokens.last(end.size()), end);
}

/// Those that match as far as the host knows, which is up to the row's own token.
std::vector<const SequenceBias*> possible_biases(const TokenRules& rules, std::span<const int32_t> before) {
  std::vector<const SequenceBias*> possible;
  for (const SequenceBias& entry : rules.sequence_bias) {
    const std::span tokens(entry.tokens);
    if (tokens.size() <= 2 || ends_with(before, tokens.first(tokens.size() - 2))) possible.push_back(&entry);
  }
  return possible;
}

int32_t forced_token(const TokenRules& rules, const Output& output, size_t length, bool is_last) {
  std::span<const int32_t> forced;
  if (length == 1) forced = rules.forced_first;
  if (is_last && !rules.forced_last.empty()) forced = rules.forced_last;
  if (forced.empty()) return kNoToken;
  return forced[output.options.temperature > 0 ? derive_key(output.seed, length) % forced.size() : 0];
}

}  // namespace

LogitRules::LogitRules(const RequestSpec& spec) : spec_(spec) {
  for (const auto& [token, bias] : spec.logit_bias) additive_[token].bias = bias;
  if (spec.sampling.repetition_penalty == 1) return;
  seen_ = spec.prompt;
  seen_.insert(seen_.end(), spec.also_penalised.begin(), spec.also_penalised.end());
  std::ranges::sort(seen_);
  seen_.erase(std::ranges::unique(seen_).begin(), seen_.end());
}

void LogitRules::add_generated(int32_t token) {
  if (spec_.sampling.counts_tokens()) ++additive_[token].count;
  if (spec_.sampling.repetition_penalty == 1) return;
  const auto place = std::ranges::lower_bound(seen_, token);
  if (place == seen_.end() || *place != token) seen_.insert(place, token);
}

bool LogitRules::need_tokens(int length) const {
  return spec_.rules || spec_.sampling.repetition_penalty != 1 || spec_.sampling.counts_tokens() ||
         length - std::ssize(spec_.prompt) < spec_.min_new_tokens;
}

std::vector<LogitRules::Ban> LogitRules::bans(std::span<const int32_t> before) const {
  std::vector<Ban> bans;
  const auto ban_all = [&](std::span<const int32_t> ids) {
    for (const int32_t token : ids) bans.push_back({token});
  };
  const auto new_tokens = std::ssize(before) + 1 - std::ssize(spec_.prompt);
  if (new_tokens < spec_.min_new_tokens) ban_all(spec_.end_tokens);
  if (!spec_.rules) return bans;

  const TokenRules& rules = *spec_.rules;
  ban_all(rules.suppressed);
  if (new_tokens == (spec_.prompt.size() == 1 && !rules.forced_first.empty() ? 1 : 0)) ban_all(rules.begin_suppressed);
  if (rules.no_repeat_ngram_size == 1) {
    ban_all(before);
    bans.push_back({kOwnToken});
  } else if (rules.no_repeat_ngram_size > 1) {
    // An n-gram would repeat if its first n - 2 tokens end `before`, and its next is the row's own.
    const size_t known = rules.no_repeat_ngram_size - 2;
    for (size_t next = known; next < before.size(); ++next) {
      if (!ends_with(before, before.subspan(next - known, known))) continue;
      bans.push_back({next + 1 < before.size() ? before[next + 1] : kOwnToken, before[next]});
    }
  }
  return bans;
}

void LogitRules::append_to(Output& output, std::vector<int32_t>& rule_words, std::span<const int32_t> before,
                           bool is_last) const {
  if (spec_.rules) {
    output.given_token = forced_token(*spec_.rules, output, before.size() + 1, is_last);
    if (output.given_token != kNoToken) return;
    output.biased = append_columns(
        rule_words, possible_biases(*spec_.rules, before),
        [](const SequenceBias* entry) { return entry->tokens.back(); },
        [](const SequenceBias* entry) { return entry->tokens.size() > 1 ? entry->tokens.end()[-2] : kAnyToken; },
        [](const SequenceBias* entry) { return std::bit_cast<int32_t>(entry->bias); });
  }
  output.penalised = append_columns(rule_words, seen_, std::identity{});
  output.banned = append_columns(rule_words, bans(before), &Ban::token, &Ban::follows);
  output.additive = append_columns(
      rule_words, additive_, [](const auto& entry) { return entry.first; },
      [](const auto& entry) { return entry.second.count; },
      [](const auto& entry) { return std::bit_cast<int32_t>(entry.second.bias); });
}

}  // namespace shardwise
