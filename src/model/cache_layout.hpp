#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace shardwise {

/// What a block keeps for kPageTokens tokens of a sequence.
struct StateSpec {
  size_t bytes = 0;        // On this rank.
  size_t whole_bytes = 0;  // On a lone rank.
  int window = 0;          // Tokens that it must keep, the newest included; 0 for all.
};

/// Packs the blocks' states into cache groups, which are the same on every rank.
///
/// A group's blocks share its pages and its page table, and it keeps the widest of their windows. All groups' pages
/// have one size, so that they draw on one pool: what a window frees can hold any other state. Five windowed layers to
/// each full one thus make six groups.
///
/// Pipeline stages share the groups and the page numbers, but a rank's page holds only its own stage's states. A stage
/// with fewer full layers than another puts windowed ones in their place, so none holds more than the neediest needs.
struct CacheLayout {
  struct Place {
    int group = 0;
    size_t offset = 0;  // Bytes from the start of a page.
  };

  CacheLayout() = default;

  /// For a rank of stage `own`. `stages` has the states of each.
  CacheLayout(std::span<const std::vector<StateSpec>> stages, int own);

  std::vector<Place> places;  // By state of its own stage.
  std::vector<int> windows;   // By group.
  size_t page_bytes = 0;      // On this rank. 0 if its stage keeps nothing.
};

}  // namespace shardwise
