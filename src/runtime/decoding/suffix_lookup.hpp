#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/decoding/chances.hpp"

namespace shardwise {

/// Drafts from one sequence's own tokens: what followed the longest suffix when it last appeared.
///
/// Hash chains of a few n-gram sizes lead to earlier places, of which it compares the latest. So a token costs constant
/// time. Every new token also shows whether the match was right, without any draft being checked.
class SuffixLookup {
 public:
  using Tokens = std::span<const int32_t>;

  /// Takes in the tokens that are new since the last call.
  void follow(Tokens tokens);

  /// The length of the match, or 0.
  int matched() const { return matched_; }

  /// Those of the tokens that draft() gives, from the one after the first `skipped` on.
  Chances chances(int skipped = 0) const;

  /// A match that runs into the end of the tokens goes on with its own drafts. There must be a match.
  std::vector<int32_t> draft(Tokens tokens, int count) const;

 private:
  static constexpr std::array<int, 3> kOrders{8, 3, 1};
  static constexpr int kNone = -1;

  /// An entry is the index of the token that follows an n-gram.
  struct Chains {
    std::vector<int32_t> latest;    // By hash.
    std::vector<int32_t> previous;  // By entry.
  };

  static size_t class_of(int matched);
  void index(Tokens tokens);
  void search(Tokens tokens);

  std::array<Chains, kOrders.size()> chains_;
  int indexed_ = 0;  // Entries.
  int followed_ = 0;
  int source_ = 0;  // The token that follows the match.
  int matched_ = 0;

  /// By class of the match's length.
  std::array<HitRate, 6> rates_{{{0.08F, 12}, {0.25F, 6}, {0.4F, 4}, {0.55F, 4}, {0.75F, 4}, {0.92F, 8}}};
};

}  // namespace shardwise
