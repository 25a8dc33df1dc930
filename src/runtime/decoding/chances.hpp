#pragma once

#include <array>

#include "backend/step.hpp"

namespace shardwise {

inline constexpr int kMaxDrafts = kMaxDecodeRun - 1;

/// For each draft in turn, the chance that it and all before it are accepted.
using Chances = std::array<float, kMaxDrafts>;

/// Estimates how often a guess is right, from a prior and from guesses that count less as they age.
class HitRate {
 public:
  constexpr HitRate(float prior, float prior_weight) : prior_hits_(prior * prior_weight), prior_weight_(prior_weight) {}

  float rate() const { return (prior_hits_ + hits_) / (prior_weight_ + tries_); }

  void add(int hits, int tries) {
    hits_ += static_cast<float>(hits);
    tries_ += static_cast<float>(tries);
  }

  void age(float kept) {
    hits_ *= kept;
    tries_ *= kept;
  }

 private:
  float prior_hits_;
  float prior_weight_;
  float hits_ = 0;
  float tries_ = 0;
};

}  // namespace shardwise
