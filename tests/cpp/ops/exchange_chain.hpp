#pragma once

#include "harness.hpp"

namespace shardwise::op_tests {

/// A step of many float32 exchanges between GPU ranks: one-shot and two-shot all-reduces and broadcasts, in a random
/// order and on data that changes each time. Partial sums are poisoned as soon as an all-reduce lets go of them.
class ExchangeChain {
 public:
  ExchangeChain(Ranks& ranks, int all_reduces);

  static Batch batch(bool captured);

  /// `index` counts this process's ranks.
  void issue(int index) const;
  void run(bool captured) const;

  /// After a step: the values that are wrong, on all of this process's ranks.
  int count_wrong() const;

 private:
  static constexpr int kHidden = 256;
  static constexpr int kOneShotRows = 2;
  static constexpr int kTwoShotRows = 9;
  static constexpr int kStarts = 61;

  struct Link {
    int start = 0;  // Its first row of the inputs.
    Range results;
    bool broadcasts = false;
  };

  struct Held {
    Rows inputs;
    Rows poison;
    Rows residual;
    Rows results;
  };

  void add_link(Link link, int rows);

  Ranks& ranks_;
  std::deque<Device::Scope> scopes_;
  std::vector<Link> links_;
  std::vector<Held> held_;
  std::vector<float> expected_;
};

}  // namespace shardwise::op_tests
