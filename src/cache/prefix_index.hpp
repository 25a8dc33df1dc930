#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "backend/batch.hpp"

namespace shardwise {

/// Finds the pages that hold given tokens after a given prefix. Tokens are compared whole and never hashed, so no
/// prompt can be taken for another.
class PrefixIndex {
 public:
  /// Names a run of whole pages from the start of a sequence. The index gives positive numbers, and none twice. The
  /// other numbers, the scope and the adapter are the caller's, for empty prefixes that must not be mixed.
  struct Name {
    int64_t number = 0;
    std::string scope;
    int32_t adapter = kNoAdapter;

    auto operator<=>(const Name&) const = default;
  };

  using Tokens = std::span<const int32_t>;  // Of one page, from its start.

  /// Tokens match in runs of this many. If one were enough, clients that share a scope could read each other's prompts
  /// by guessing them token by token, and watching for hits.
  static constexpr int kRun = 16;

  using Pages = std::span<const int32_t>;  // One for each cache group.

  /// Pages are evicted one by one. An entry stays while it has one, or leads to another entry.
  struct Entry {
    Name name;                      // Of the prefix with these tokens.
    std::vector<int32_t> pages;     // kNoPage where a group's is gone.
    std::vector<int32_t> snapshot;  // Of the recurrent state after these tokens, or none. Likewise.
    int uses = 0;                   // Its pages and the entries that follow it.

    bool has_snapshot() const { return !snapshot.empty() && std::ranges::count(snapshot, kNoPage) == 0; }
  };

  /// The first tokens of an entry that has all of its pages.
  struct Part {
    Pages pages;
    int tokens = 0;
  };

  /// For a full page. Null if there is none.
  const Entry* find(const Name& before, Tokens tokens) const;

  /// The entry that starts with the most runs of `tokens`. The part is empty if there is none.
  Part find_part(const Name& before, Tokens tokens) const;

  /// For a full page. Returns the name of the longer prefix. Where other pages hold it already, those stay.
  Name add(const Name& before, Tokens tokens, Pages pages);

  /// For a page that will never be filled. It is left out unless it has a run that no other page has.
  void add_part(const Name& before, Tokens tokens, Pages pages);

  /// For a prefix that is in the index. Returns false, and adds nothing, if it has a whole snapshot already.
  bool add_snapshot(const Name& prefix, Pages pages);

  /// The pages that are left of a prefix's snapshot.
  std::vector<int32_t> snapshot_of(const Name& prefix) const;

  bool holds(int32_t page) const { return by_page_.contains(page); }
  void forget(int32_t page);

 private:
  using Key = std::pair<Name, std::array<int32_t, kPageTokens>>;
  static Key key_of(const Name& before, Tokens tokens);

  using Place = std::map<Key, Entry>::iterator;

  /// Gives `own`, a list of the entry's, those of `pages` that it lacks.
  void fill(Place place, std::vector<int32_t>& own, Pages pages);

  std::map<Key, Entry> entries_;
  std::unordered_map<int32_t, Place> by_page_;
  std::unordered_map<int64_t, Place> by_number_;
  int64_t last_number_ = 0;
};

}  // namespace shardwise
