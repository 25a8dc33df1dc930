#pragma once

#include <span>
#include <vector>

#include "cache/page_pool.hpp"

namespace shardwise {

/// The pages that sequences need, given each cache group's window. Planning uses it too.
struct CacheGroups {
  std::vector<int> windows{0};  // 0 for a group that keeps every token.
  int step_tokens = 1;          // The most that a sequence runs in a step.
  int state_pages = 0;          // Of a sequence's recurrent state.
  int draft_reach = 0;          // The most positions that a decoding sequence needs in a step, if it has drafts.

  int size() const { return static_cast<int>(windows.size()); }

  /// The first of a sequence's pages that a group needs in order to go on from the start of page `page`.
  int first_needed(int group, int page) const;

  /// The pages of its window, and of a step with its drafts, or of a longer run that cannot be cut.
  int most_held(int group, int uncut = 0) const;

  /// The most that a sequence of up to `length` tokens holds at once.
  int64_t pages_for(int length) const;

  /// The longest sequence that `pages` can serve, up to `limit`.
  int tokens_in(int pages, int limit) const;
};

/// The next turn of a chat may write so many last tokens of a prompt, or of an answer, in another way.
inline constexpr int kUnsettledTokens = 16;

/// A copy of a sequence's recurrent state, on its way into the prefix index.
struct Snapshot {
  std::vector<int32_t> pages;  // None if there is no snapshot.
  int page = 0;                // It is taken before the step that starts this page of the sequence.
  bool is_passing = false;     // The sequence's next passing one takes its place.
};

/// What a sequence holds of the cache.
struct PageTable {
  std::vector<int32_t> pages;   // [page of the sequence][group], with kNoPage outside `held`.
  std::vector<Range> held;      // By group. Empty while it holds nothing.
  std::vector<int32_t> source;  // Pages that its first step copies, one a group, or none.
  bool slides = true;           // If not, it keeps what leaves a window, for others to go on from any length.
  int indexed = 0;              // Its first pages, that the prefix index knows.
  PrefixIndex::Name prefix;     // Their name.

  std::vector<int32_t> state;         // Its recurrent state.
  std::vector<int32_t> state_source;  // The state that its first step copies, or none.
  int known = 0;                      // Its first pages that the index knew at its start, with a snapshot or not.
  Snapshot snapshot;
  PrefixIndex::Name passing;  // Where its last passing snapshot is.
  PrefixIndex::Name passed;   // The one before, until the tokens up to the last have settled.
};

/// Gives sequences their pages in all cache groups, frees what leaves a window, and finds prefixes.
///
/// A step in flight may still use the pages that are freed. That is safe, because steps run in order.
class CacheManager {
 public:
  using Tokens = std::span<const int32_t>;  // From the start of a sequence.

  CacheManager(CacheGroups groups, PagePool pool) : groups_(std::move(groups)), pool_(std::move(pool)) {}

  const CacheGroups& groups() const { return groups_; }
  const PagePool& pool() const { return pool_; }

  /// Shares the first pages of a table that does not slide. Its recurrent state, or else the source of that, becomes
  /// the source of the new table's.
  PageTable share(const PageTable& from, int pages);

  /// Makes page `page` of `from` the source of a copy.
  void borrow(PageTable& table, const PageTable& from, int page);

  /// Shares the longest run of whole pages, of `tokens` after `root`, from which every group can go on. Recurrent
  /// state goes on only from a snapshot.
  PageTable match_prefix(const PrefixIndex::Name& root, Tokens tokens);

  /// Then borrows the page that starts most like the next one. Returns the tokens that they have in common.
  int match_part(PageTable& table, Tokens tokens);

  /// Adds what a sequence needs to get from `computed` tokens to `length`: in all groups, or in none. A windowed group
  /// takes its most at once, and later only as many as it frees. So a prompt that starts does not run out by itself.
  bool reserve(PageTable& table, int computed, int length, int uncut = 0);

  /// Offers the pages that hold `written` to later sequences. With `is_final`, also the last one that is not full.
  void index(PageTable& table, Tokens written, bool is_final);

  /// Has the step that starts at `computed`, a page's edge, copy the recurrent state first, if there are pages for it.
  /// index() offers the copy once that step has been queued.
  void take_snapshot(PageTable& table, int computed, bool is_passing);

  /// Once a sequence has run up to `computed`: frees its source, and what has left a window.
  void commit(PageTable& table, int computed);

  void release(PageTable& table);

  /// As PagePool::clear.
  void clear(bool forgets_pages) { pool_.clear(forgets_pages); }

  /// Adds the table's pages for a step that runs `positions`, and gives a row that points to them. A first step copies
  /// the table's sources.
  BatchRow describe(const PageTable& table, Range positions, bool is_first, Batch& batch) const;

 private:
  void offer_snapshot(PageTable& table, int written);
  void discard_passed(PageTable& table);

  std::span<const int32_t> entry(const PageTable& table, int page) const {
    return std::span(table.pages).subspan(size_t{1} * page * groups_.size(), groups_.size());
  }

  CacheGroups groups_;
  PagePool pool_;
};

}  // namespace shardwise
