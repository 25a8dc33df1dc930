#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <unordered_map>

#include "model/batch.hpp"

namespace shardwise {

/// Finds the full page that holds given tokens after a given prefix. Tokens are compared whole and never hashed, so
/// no prompt can be taken for another.
class PrefixIndex {
 public:
  /// Names a run of whole pages from the start of a sequence. Names are never given twice. Those that are not positive
  /// are the caller's, for empty prefixes that must not be mixed.
  using Name = int64_t;
  using Tokens = std::span<const int32_t, kPageTokens>;

  struct Entry {
    Name name;  // Of the prefix with this page.
    int32_t page;
  };

  std::optional<Entry> find(Name before, Tokens tokens) const;

  /// Returns the name of the longer prefix. If another page holds it already, that one stays.
  Name add(Name before, Tokens tokens, int32_t page);

  bool holds(int32_t page) const { return by_page_.contains(page); }
  void forget(int32_t page);

 private:
  using Key = std::pair<Name, std::array<int32_t, kPageTokens>>;
  static Key key_of(Name before, Tokens tokens);

  std::map<Key, Entry> entries_;
  std::unordered_map<int32_t, std::map<Key, Entry>::iterator> by_page_;
  Name last_name_ = 0;
};

}  // namespace shardwise
