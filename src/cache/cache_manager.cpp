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

int CacheGroups::most_held(int group) const {
  const int step_pages = ceil_div(kPageTokens - 1 + step_tokens, kPageTokens);  // Wherever in a page it starts.
  return windows[group] > 0 ? window_pages(windows[group]) + step_pages : INT32_MAX;
}

int64_t CacheGroups::pages_for(int length) const {
  int64_t pages = 0;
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
          .held = std::vector<Range>(groups_.size(), {0, pages})};
}

void CacheManager::borrow(PageTable& table, const PageTable& from, int page) {
  table.source = pool_.share(entry(from, page));
}

PageTable CacheManager::match_prefix(const PrefixIndex::Name& root, Tokens tokens) {
  PageTable table{.prefix = root};
  std::vector<int32_t> found;
  std::vector<int> unbroken_from(groups_.size());  // The page after the last one that a group lacks.
  const PrefixIndex::Name* name = &root;
  for (int pages = 1; pages <= std::ssize(tokens) / kPageTokens; ++pages) {
    const PrefixIndex::Entry* next = pool_.prefixes().find(*name, page_of(tokens, pages - 1));
    if (next == nullptr) break;
    name = &next->name;
    found.insert(found.end(), next->pages.begin(), next->pages.end());
    bool can_go_on = true;
    for (int group = 0; group < groups_.size(); ++group) {
      if (next->pages[group] == kNoPage) unbroken_from[group] = pages;
      can_go_on = can_go_on && unbroken_from[group] <= groups_.first_needed(group, pages);
    }
    if (can_go_on) table = {.indexed = pages, .prefix = *name};
  }

  found.resize(size_t{1} * table.indexed * groups_.size());
  for (int group = 0; group < groups_.size(); ++group) {
    table.held.push_back({groups_.first_needed(group, table.indexed), table.indexed});
    for (int page = 0; page < table.held.back().begin; ++page) found[page * groups_.size() + group] = kNoPage;
  }
  table.pages = pool_.share(found);
  return table;
}

int CacheManager::match_part(PageTable& table, Tokens tokens) {
  const PrefixIndex::Part part = pool_.prefixes().find_part(table.prefix, page_of(tokens, table.indexed));
  table.source = pool_.share(part.pages);
  return part.tokens;
}

bool CacheManager::reserve(PageTable& table, int computed, int length) {
  const int all = ceil_div(length, kPageTokens);
  const auto end_of = [&](int group) {
    if (!table.slides) return all;
    const int first = groups_.first_needed(group, computed / kPageTokens);
    return first + std::min(all - first, groups_.most_held(group));
  };
  int missing = 0;
  for (int group = 0; group < groups_.size(); ++group) missing += std::max(end_of(group) - table.held[group].end, 0);
  if (missing == 0) return true;

  const auto taken = pool_.take(missing);
  if (!taken) return false;
  table.pages.resize(size_t{1} * all * groups_.size(), kNoPage);
  auto next = taken->begin();
  for (int group = 0; group < groups_.size(); ++group) {
    for (int& page = table.held[group].end; page < end_of(group); ++page)
      table.pages[page * groups_.size() + group] = *next++;
  }
  return true;
}

void CacheManager::index(PageTable& table, Tokens written, bool is_final) {
  int& page = table.indexed;
  for (; page < std::ssize(written) / kPageTokens; ++page)
    table.prefix = pool_.prefixes().add(table.prefix, page_of(written, page), entry(table, page));
  if (is_final && !page_of(written, page).empty())
    pool_.prefixes().add_part(table.prefix, page_of(written, page), entry(table, page));
}

void CacheManager::commit(PageTable& table, int computed) {
  std::vector<int32_t> left = std::exchange(table.source, {});
  for (int group = 0; table.slides && group < groups_.size(); ++group) {
    for (int& page = table.held[group].begin; page < groups_.first_needed(group, computed / kPageTokens); ++page)
      left.push_back(std::exchange(table.pages[page * groups_.size() + group], kNoPage));
  }
  if (!left.empty()) pool_.release(left);
}

void CacheManager::release(PageTable& table) {
  pool_.release(table.pages);
  pool_.release(table.source);
  table = {};
}

void CacheManager::describe(const PageTable& table, int end, std::optional<int> start, Batch& batch) const {
  const auto entries = std::span(table.pages).first(size_t{1} * ceil_div(end, kPageTokens) * groups_.size());
  batch.pages.insert(batch.pages.end(), entries.begin(), entries.end());
  for (size_t group = 0; start && group < table.source.size(); ++group)
    batch.page_copies.push_back({table.source[group], entry(table, *start / kPageTokens)[group]});
}

}  // namespace shardwise
