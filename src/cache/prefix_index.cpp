#include "cache/prefix_index.hpp"

#include <algorithm>
#include <iterator>

namespace shardwise {

PrefixIndex::Key PrefixIndex::key_of(const Name& before, Tokens tokens) {
  Key key{before, {}};
  std::fill(std::ranges::copy(tokens, key.second.begin()).out, key.second.end(), -1);
  return key;
}

std::optional<PrefixIndex::Entry> PrefixIndex::find(const Name& before, Tokens tokens) const {
  const auto found = entries_.find(key_of(before, tokens));
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

// Keys are sorted, so the one with the longest common start is a neighbour.
PrefixIndex::Part PrefixIndex::find_part(const Name& before, Tokens tokens) const {
  Part best;
  const auto consider = [&](const auto& known) {
    const auto& [key, entry] = known;
    const auto common = static_cast<int>(std::ranges::mismatch(tokens, key.second).in1 - tokens.begin()) / kRun * kRun;
    if (key.first == before && common > best.tokens) best = {entry.page, common};
  };
  const auto above = entries_.lower_bound(key_of(before, tokens));
  if (above != entries_.end()) consider(*above);
  if (above != entries_.begin()) consider(*std::prev(above));
  return best;
}

PrefixIndex::Name PrefixIndex::add(const Name& before, Tokens tokens, int32_t page) {
  const auto [entry, is_new] = entries_.try_emplace(key_of(before, tokens), Entry{{++last_number_}, page});
  if (is_new) by_page_.emplace(page, entry);
  return entry->second.name;
}

void PrefixIndex::add_part(const Name& before, Tokens tokens, int32_t page) {
  if (find_part(before, tokens).tokens + kRun <= std::ssize(tokens)) add(before, tokens, page);
}

void PrefixIndex::forget(int32_t page) { entries_.erase(by_page_.extract(page).mapped()); }

}  // namespace shardwise
