#include "cache/prefix_index.hpp"

#include <algorithm>
#include <iterator>

namespace shardwise {

PrefixIndex::Key PrefixIndex::key_of(const Name& before, Tokens tokens) {
  Key key{before, {}};
  std::fill(std::ranges::copy(tokens, key.second.begin()).out, key.second.end(), -1);
  return key;
}

const PrefixIndex::Entry* PrefixIndex::find(const Name& before, Tokens tokens) const {
  const auto found = entries_.find(key_of(before, tokens));
  return found == entries_.end() ? nullptr : &found->second;
}

// Keys are sorted, so the one with the longest common start is a neighbour.
PrefixIndex::Part PrefixIndex::find_part(const Name& before, Tokens tokens) const {
  Part best;
  const auto consider = [&](const auto& known) {
    const auto& [key, entry] = known;
    const auto common = static_cast<int>(std::ranges::mismatch(tokens, key.second).in1 - tokens.begin()) / kRun * kRun;
    if (key.first == before && common > best.tokens && std::ranges::count(entry.pages, kNoPage) == 0)
      best = {entry.pages, common};
  };
  const auto above = entries_.lower_bound(key_of(before, tokens));
  if (above != entries_.end()) consider(*above);
  if (above != entries_.begin()) consider(*std::prev(above));
  return best;
}

PrefixIndex::Name PrefixIndex::add(const Name& before, Tokens tokens, Pages pages) {
  const auto [place, is_new] = entries_.try_emplace(key_of(before, tokens));
  Entry& entry = place->second;
  if (is_new) {
    entry = {.name = {++last_number_}};
    by_number_.emplace(last_number_, place);
    if (const auto parent = by_number_.find(before.number); parent != by_number_.end()) ++parent->second->second.uses;
  }
  fill(place, entry.pages, pages);
  return entry.name;
}

void PrefixIndex::fill(Place place, std::vector<int32_t>& own, Pages pages) {
  own.resize(pages.size(), kNoPage);
  for (size_t index = 0; index < pages.size(); ++index) {
    if (own[index] != kNoPage) continue;
    by_page_.emplace(own[index] = pages[index], place);
    ++place->second.uses;
  }
}

bool PrefixIndex::add_snapshot(const Name& prefix, Pages pages) {
  const auto found = by_number_.find(prefix.number);
  if (found == by_number_.end() || found->second->second.has_snapshot()) return false;
  fill(found->second, found->second->second.snapshot, pages);
  return true;
}

std::vector<int32_t> PrefixIndex::snapshot_of(const Name& prefix) const {
  const auto found = by_number_.find(prefix.number);
  std::vector<int32_t> pages = found == by_number_.end() ? std::vector<int32_t>() : found->second->second.snapshot;
  std::erase(pages, kNoPage);
  return pages;
}

void PrefixIndex::add_part(const Name& before, Tokens tokens, Pages pages) {
  if (find_part(before, tokens).tokens + kRun <= std::ssize(tokens)) add(before, tokens, pages);
}

void PrefixIndex::forget(int32_t page) {
  Place place = by_page_.extract(page).mapped();
  std::ranges::replace(place->second.pages, page, kNoPage);
  std::ranges::replace(place->second.snapshot, page, kNoPage);
  while (--place->second.uses == 0) {
    const auto parent = by_number_.find(place->first.first.number);
    by_number_.erase(place->second.name.number);
    entries_.erase(place);
    if (parent == by_number_.end()) return;
    place = parent->second;
  }
}

}  // namespace shardwise
