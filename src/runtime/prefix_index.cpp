#include "runtime/prefix_index.hpp"

#include <algorithm>

namespace shardwise {

PrefixIndex::Key PrefixIndex::key_of(Name before, Tokens tokens) {
  Key key{before, {}};
  std::ranges::copy(tokens, key.second.begin());
  return key;
}

std::optional<PrefixIndex::Entry> PrefixIndex::find(Name before, Tokens tokens) const {
  const auto found = entries_.find(key_of(before, tokens));
  return found == entries_.end() ? std::nullopt : std::optional(found->second);
}

PrefixIndex::Name PrefixIndex::add(Name before, Tokens tokens, int32_t page) {
  const auto [entry, is_new] = entries_.try_emplace(key_of(before, tokens), Entry{++last_name_, page});
  if (is_new) by_page_.emplace(page, entry);
  return entry->second.name;
}

void PrefixIndex::forget(int32_t page) { entries_.erase(by_page_.extract(page).mapped()); }

}  // namespace shardwise
