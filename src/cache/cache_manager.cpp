#include "cache/cache_manager.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {
namespace {

PrefixIndex::Tokens page_of(CacheManager::Tokens tokens, int page) {
  const size_t first = size_t{kPageTokens} * page;
  return tokens.subspan(first, std::min<size_t>(kPageTokens, tokens.size() - first));
}

int window_pages(int window) { return 1 + (window - 1) / kPageTokens; }

}  // namespace

// Windows are kept from the start of a page on, so that the prefix cache can go on from a sequence's last whole page.
int CacheGroups::first_needed(int group, int page) const {
  return windows[group] > 0 ? std::max(page - window_pages(windows[group]), 0) : 0;
}

int CacheGroups::most_held(int group, int uncut) const {
  const int step_pages = ceil_div(kPageTokens - 1 + std::max({step_tokens, draft_reach, uncut}),
                                  kPageTokens);  // Wherever in a page it starts.
  return windows[group] > 0 ? window_pages(windows[group]) + step_pages : INT32_MAX;
}

int64_t CacheGroups::pages_for(int length) const {
  int64_t pages = state_pages;
  for (int group = 0; group < size(); ++group) pages += std::min(ceil_div(length, kPageTokens), most_held(group));
  return pages;
}

int CacheGroups::tokens_in(int pages, int limit) const {
  Range fitting{0, ceil_div(limit, kPageTokens) + 1};  // In pages: `begin` fits, and `end` does not.
  while (fitting.size() > 1) {
    const int middle = fitting.begin + fitting.size() / 2;
    (pages_for(middle * kPageTokens) <= pages ? fitting.begin : fitting.end) = middle;
  }
  return std::min(fitting.begin * kPageTokens, limit);
}

PageTable CacheManager::share(const PageTable& from, int pages) {
  return {.pages = pool_.share(std::span(from.pages).first(size_t{1} * pages * groups_.size())),
          .held = std::vector<Range>(groups_.size(), {0, pages}),
          .state_source = pool_.share(from.state.empty() ? from.state_source : from.state)};
}

void CacheManager::borrow(PageTable& table, const PageTable& from, int page) {
  table.source = pool_.share(entry(from, page));
}

PageTable CacheManager::match_prefix(const PrefixIndex::Name& root, Tokens tokens) {
  PageTable table{.prefix = root};
  std::vector<int32_t> found;
  std::vector<int> unbroken_from(groups_.size());  // The page after the last one that a group lacks.
  const PrefixIndex::Name* name = &root;
  std::span<const int32_t> snapshot;
  int known = 0;
  for (int pages = 1; pages <= std::ssize(tokens) / kPageTokens; ++pages) {
    const PrefixIndex::Entry* next = pool_.prefixes().find(*name, page_of(tokens, pages - 1));
    if (next == nullptr) break;
    name = &next->name;
    found.insert(found.end(), next->pages.begin(), next->pages.end());
    known = pages;
    bool can_go_on = groups_.state_pages == 0 || next->has_snapshot();
    for (int group = 0; group < groups_.size(); ++group) {
      if (next->pages[group] == kNoPage) unbroken_from[group] = pages;
      can_go_on = can_go_on && unbroken_from[group] <= groups_.first_needed(group, pages);
    }
    if (!can_go_on) continue;
    table = {.indexed = pages, .prefix = *name};
    snapshot = next->snapshot;
  }
  table.known = known;
  table.state_source = pool_.share(snapshot);

  found.resize(size_t{1} * table.indexed * groups_.size());
  for (int group = 0; group < groups_.size(); ++group) {
    table.held.push_back({groups_.first_needed(group, table.indexed), table.indexed});
    for (int page = 0; page < table.held.back().begin; ++page) found[page * groups_.size() + group] = kNoPage;
  }
  table.pages = pool_.share(found);
  return table;
}

int CacheManager::match_part(PageTable& table, Tokens tokens) {
  if (groups_.state_pages > 0) return 0;
  const PrefixIndex::Part part = pool_.prefixes().find_part(table.prefix, page_of(tokens, table.indexed));
  table.source = pool_.share(part.pages);
  return part.tokens;
}

bool CacheManager::reserve(PageTable& table, int computed, int length, int uncut) {
  const int all = ceil_div(length, kPageTokens);
  const auto end_of = [&](int group) {
    if (!table.slides) return all;
    const int first = groups_.first_needed(group, computed / kPageTokens);
    return first + std::min(all - first, groups_.most_held(group, uncut));
  };
  int missing = table.state.empty() ? groups_.state_pages : 0;
  for (int group = 0; group < groups_.size(); ++group) missing += std::max(end_of(group) - table.held[group].end, 0);
  if (missing == 0) return true;

  const auto taken = pool_.take(missing);
  if (!taken) return false;
  table.pages.resize(std::max(size_t{1} * all * groups_.size(), table.pages.size()), kNoPage);
  auto next = taken->begin();
  while (std::ssize(table.state) < groups_.state_pages) table.state.push_back(*next++);
  for (int group = 0; group < groups_.size(); ++group) {
    for (int& page = table.held[group].end; page < end_of(group); ++page)
      table.pages[page * groups_.size() + group] = *next++;
  }
  return true;
}

void CacheManager::index(PageTable& table, Tokens written, bool is_final) {
  int& page = table.indexed;
  for (;; ++page) {
    offer_snapshot(table, static_cast<int>(written.size()));
    if (page >= std::ssize(written) / kPageTokens) break;
    table.prefix = pool_.prefixes().add(table.prefix, page_of(written, page), entry(table, page));
  }
  if (std::ssize(written) % kPageTokens >= kUnsettledTokens) discard_passed(table);
  if (is_final && groups_.state_pages == 0 && !page_of(written, page).empty())
    pool_.prefixes().add_part(table.prefix, page_of(written, page), entry(table, page));
}

void CacheManager::take_snapshot(PageTable& table, int computed, bool is_passing) {
  if (!table.snapshot.pages.empty()) return;
  discard_passed(table);
  if (auto pages = pool_.take(groups_.state_pages))
    table.snapshot = {std::move(*pages), computed / kPageTokens, is_passing};
}

void CacheManager::offer_snapshot(PageTable& table, int written) {
  Snapshot& snapshot = table.snapshot;
  if (snapshot.pages.empty() || snapshot.page != table.indexed || written <= snapshot.page * kPageTokens) return;
  if (pool_.prefixes().add_snapshot(table.prefix, snapshot.pages) && snapshot.is_passing)
    table.passed = std::exchange(table.passing, table.prefix);
  pool_.release(snapshot.pages);
}

void CacheManager::discard_passed(PageTable& table) {
  if (table.passed.number != 0) pool_.discard(pool_.prefixes().snapshot_of(std::exchange(table.passed, {})));
}

void CacheManager::commit(PageTable& table, int computed) {
  std::vector<int32_t> left = std::exchange(table.source, {});
  for (int group = 0; table.slides && group < groups_.size(); ++group) {
    for (int& page = table.held[group].begin; page < groups_.first_needed(group, computed / kPageTokens); ++page)
      left.push_back(std::exchange(table.pages[page * groups_.size() + group], kNoPage));
  }
  if (!left.empty()) pool_.release(left);
  if (!table.state_source.empty()) pool_.release(table.state_source);
}

void CacheManager::release(PageTable& table) {
  pool_.release(table.pages);
  for (std::vector<int32_t>* pages : {&table.source, &table.state, &table.state_source, &table.snapshot.pages})
    pool_.release(*pages);
  table = {};
}

BatchRow CacheManager::describe(const PageTable& table, Range positions, bool is_first, Batch& batch) const {
  BatchRow row;
  row.state_pages = static_cast<int32_t>(batch.pages.size());
  batch.pages.insert(batch.pages.end(), table.state.begin(), table.state.end());
  batch.pages.resize(round_up<size_t>(batch.pages.size(), groups_.size()), kNoPage);
  row.page_table = static_cast<int32_t>(batch.pages.size()) / groups_.size();
  const auto entries = std::span(table.pages).first(size_t{1} * ceil_div(positions.end, kPageTokens) * groups_.size());
  batch.pages.insert(batch.pages.end(), entries.begin(), entries.end());

  const auto copy = [&](std::span<const int32_t> from, std::span<const int32_t> to) {
    for (size_t index = 0; index < std::min(from.size(), to.size()); ++index)
      batch.page_copies.push_back({from[index], to[index]});
  };
  if (is_first) {
    copy(table.source, entry(table, positions.begin / kPageTokens));
    copy(table.state_source, table.state);
  } else if (positions.begin == table.snapshot.page * kPageTokens) {
    copy(table.state, table.snapshot.pages);
  }
  return row;
}

}  // namespace shardwise
