#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/decoding/grammar.hpp"

namespace shardwise {

/// A sequence's place in its request's grammar. It copies the grammar when first used, so waiting costs no memory.
class GrammarCursor {
 public:
  /// Writes a mask for the token after `generated`, and one for that after each of `drafts`. The masks after a draft
  /// that must be rejected stay as they are. `generated` only ever grows.
  void write_masks(const Grammar& grammar, std::span<const int32_t> end_tokens, std::span<const int32_t> generated,
                   std::span<const int32_t> drafts, std::span<uint32_t> masks);

  /// Why its masks allow no token any more, or nothing.
  std::string failure() const;

 private:
  // Every sequence of a step waits for its masks, and those of an ambiguous grammar take ever longer. So each mask
  // earns some seconds of CPU time, which can be saved up to a limit.
  static constexpr double kEarned = 0.02;
  static constexpr double kMostSaved = 0.25;

  void follow(std::span<const int32_t> end_tokens, std::span<const int32_t> generated, std::span<const int32_t> drafts,
              std::span<uint32_t> masks);

  double saved_ = kMostSaved;
  std::optional<Grammar> grammar_;
  size_t settled_ = 0;          // Generated tokens that it has passed.
  std::vector<int32_t> ahead_;  // Drafts that it has passed after those.
};

}  // namespace shardwise
