#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "backend/recurrent.hpp"

namespace shardwise {

/// What a block keeps for kPageTokens tokens of a sequence.
struct StateSpec {
  size_t bytes = 0;        // On this rank.
  size_t whole_bytes = 0;  // On a lone rank.
  int window = 0;          // Tokens that it must keep, the newest included; 0 for all.
  size_t usual_bytes = 0;  // On a rank of an even split. Unlike `bytes`, it is the same on all ranks.
};

/// The recurrent state of one sequence, on one stage: slots of one size, such as one for each head.
struct RecurrentSlots {
  size_t bytes = 0;
  int own = 0;    // On this rank.
  int usual = 0;  // On a rank of an even split.
};

/// Packs the blocks' states into cache groups, which are the same on every rank.
///
/// A group's blocks share its pages and its page table, and it keeps the widest of their windows. All groups' pages
/// have one size, so that they draw on one pool: what a window frees can hold any other state. Five windowed layers to
/// each full one thus make six groups.
///
/// Pipeline stages share the groups and the page numbers, but a rank's page holds only its own stage's states. A stage
/// with fewer full layers than another puts windowed ones in their place, so none holds more than the neediest needs.
///
/// Recurrent state takes pages of the same pool. Their number is the same on every rank, so one that has more than the
/// usual share of it has larger pages.
struct CacheLayout {
  struct Place {
    int group = 0;
    size_t offset = 0;  // Bytes from the start of a page.
  };

  CacheLayout() = default;

  /// For a rank of stage `own`. `stages` has the states of each.
  CacheLayout(std::span<const std::vector<StateSpec>> stages, int own, std::span<const RecurrentSlots> recurrent = {});

  std::vector<Place> places;  // By state of its own stage.
  std::vector<int> windows;   // By group.
  size_t page_bytes = 0;      // On this rank. 0 if its stage keeps nothing.
  int state_pages = 0;        // That a sequence's recurrent state takes.
  StatePlace state;           // Of the stage's first slot.
};

}  // namespace shardwise
