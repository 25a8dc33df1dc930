#include "runtime/decoding/suffix_lookup.hpp"

#include <algorithm>
#include <bit>

namespace shardwise {
namespace {

constexpr int kLongestMatch = 32;  // That is compared. A longer one predicts no better.
constexpr int kComparedPlaces = 16;

/// Of the `order` tokens before `end`.
size_t hash_before(SuffixLookup::Tokens tokens, int end, int order, size_t buckets) {
  uint64_t hash = 0;
  for (const int32_t token : tokens.subspan(end - order, order)) hash = (hash + token + 1) * 0x9e3779b97f4a7c15ULL;
  return (hash >> 32) & (buckets - 1);
}

/// The tokens before `end` that equal the last ones.
int common_suffix(SuffixLookup::Tokens tokens, int end) {
  int length = 0;
  while (length < std::min(end, kLongestMatch) && tokens[end - 1 - length] == tokens.end()[-1 - length]) ++length;
  return length;
}

}  // namespace

size_t SuffixLookup::class_of(int matched) {
  constexpr std::array kFirstLengths{2, 3, 4, 6, 12};  // Of the classes after the first.
  return std::ranges::upper_bound(kFirstLengths, matched) - kFirstLengths.begin();
}

void SuffixLookup::index(Tokens tokens) {
  const auto count = static_cast<int>(tokens.size());
  if (tokens.size() > chains_.front().latest.size()) {
    for (Chains& chains : chains_) chains.latest.assign(2 * std::bit_ceil(tokens.size()), kNone);
    indexed_ = 0;
  }
  for (size_t size = 0; size < kOrders.size(); ++size) {
    Chains& chains = chains_[size];
    chains.previous.resize(count);
    for (int entry = std::max(indexed_, kOrders[size]); entry < count; ++entry) {
      int32_t& latest = chains.latest[hash_before(tokens, entry, kOrders[size], chains.latest.size())];
      chains.previous[entry] = latest;
      latest = entry;
    }
  }
  indexed_ = count;
}

void SuffixLookup::search(Tokens tokens) {
  index(tokens);
  const auto count = static_cast<int>(tokens.size());
  for (size_t size = 0; size < kOrders.size(); ++size) {
    if (count < kOrders[size]) continue;
    const Chains& chains = chains_[size];
    int entry = chains.latest[hash_before(tokens, count, kOrders[size], chains.latest.size())];
    for (int left = kComparedPlaces; left > 0 && entry != kNone; --left, entry = chains.previous[entry]) {
      const int length = common_suffix(tokens, entry);
      if (length <= matched_) continue;
      matched_ = length;
      source_ = entry;
    }
    if (matched_ >= kOrders[size]) return;
  }
}

// A match that predicted the next token is still the longest.
void SuffixLookup::follow(Tokens tokens) {
  constexpr float kKept = 0.95F;
  if (followed_ == 0) followed_ = static_cast<int>(tokens.size()) - 1;
  for (; followed_ < std::ssize(tokens); ++followed_) {
    const bool is_hit = matched_ > 0 && tokens[source_] == tokens[followed_];
    if (matched_ > 0) {
      HitRate& rate = rates_[class_of(matched_)];
      rate.age(kKept);
      rate.add(is_hit ? 1 : 0, 1);
    }
    matched_ = is_hit ? matched_ + 1 : 0;
    ++source_;
    if (!is_hit) search(tokens.first(followed_ + 1));
  }
}

Chances SuffixLookup::chances(int skipped) const {
  Chances chances{};
  float chance = 1;
  for (int draft = 0; matched_ > 0 && draft < skipped + kMaxDrafts; ++draft) {
    chance *= rates_[class_of(matched_ + draft)].rate();
    if (draft >= skipped) chances[draft - skipped] = chance;
  }
  return chances;
}

std::vector<int32_t> SuffixLookup::draft(Tokens tokens, int count) const {
  const Tokens period = tokens.subspan(source_);
  std::vector<int32_t> drafts(count);
  for (size_t index = 0; index < drafts.size(); ++index) drafts[index] = period[index % period.size()];
  return drafts;
}

}  // namespace shardwise
