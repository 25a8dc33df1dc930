#pragma once

#include <cstdint>
#include <vector>

#include "runtime/decoding/suffix_lookup.hpp"

namespace shardwise {

/// Where a step leaves a sequence's drafts.
struct DraftSlots {
  int first = 0;
  int pitch = 0;
  int count = 0;

  int at(int draft) const { return first + draft * pitch; }
};

/// A sequence's part in speculation.
struct DraftState {
  std::vector<int32_t> tokens;  // The drafts that follow the last token that the host knows.
  DraftSlots pending;           // Those that its latest step makes.
  SuffixLookup lookup;
  HitRate acceptance{0.7F, 1};  // Of a drafter's draft, if those before it were accepted.

  /// The tokens that a draft model has in its cache. One that drafted in the sequence's latest step has all.
  int drafter_computed = 0;

  int drafted = 0;  // So far, counting those that were checked.
  int accepted = 0;
};

}  // namespace shardwise
