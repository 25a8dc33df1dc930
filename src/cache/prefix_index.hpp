#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

#include "backend/batch.hpp"

namespace shardwise {

/// Finds the page that holds given tokens after a given prefix. Tokens are compared whole and never hashed, so no
/// prompt can be taken for another.
class PrefixIndex {
 public:
  /// Names a run of whole pages from the start of a sequence. The index gives positive numbers, and none twice. The
  /// other numbers, and the scope, are the caller's, for empty prefixes that must not be mixed.
  struct Name {
    int64_t number = 0;
    std::string scope;

    auto operator<=>(const Name&) const = default;
  };

  using Tokens = std::span<const int32_t>;  // Of one page, from its start.

  /// Tokens match in runs of this many. If one were enough, clients that share a scope could read each other's prompts
  /// by guessing them token by token, and watching for hits.
  static constexpr int kRun = 16;

  struct Entry {
    Name name;  // Of the prefix with this page.
    int32_t page;
  };

  /// The first tokens of a page.
  struct Part {
    int32_t page = 0;
    int tokens = 0;
  };

  /// For a full page.
  std::optional<Entry> find(const Name& before, Tokens tokens) const;

  /// The page that starts with the most runs of `tokens`. The part is empty if there is none.
  Part find_part(const Name& before, Tokens tokens) const;

  /// For a full page. Returns the name of the longer prefix. If another page holds it already, that one stays.
  Name add(const Name& before, Tokens tokens, int32_t page);

  /// For a page that will never be filled. It is left out unless it has a run that no other page has.
  void add_part(const Name& before, Tokens tokens, int32_t page);

  bool holds(int32_t page) const { return by_page_.contains(page); }
  void forget(int32_t page);

 private:
  using Key = std::pair<Name, std::array<int32_t, kPageTokens>>;
  static Key key_of(const Name& before, Tokens tokens);

  std::map<Key, Entry> entries_;
  std::unordered_map<int32_t, std::map<Key, Entry>::iterator> by_page_;
  int64_t last_number_ = 0;
};

}  // namespace shardwise
