#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwise {

/// How a sequence's last hidden states become one row. WeightedMean weighs a token by its position, counted from 1.
enum class Pooling : uint8_t { None, Mean, Max, First, Last, WeightedMean };

/// Pools rows as the steps bring them, so that a long sequence's are never all held.
class Pooler {
 public:
  /// Positions before `first` do not count.
  Pooler(Pooling pooling, int first) : pooling_(pooling), next_(first) {}

  /// Positions rise, but a sequence that was preempted brings its first ones again.
  void add(int position, std::span<const float> row);

  std::vector<float> result() const;

 private:
  Pooling pooling_;
  int next_;
  double weight_ = 0;
  std::vector<double> values_;
};

}  // namespace shardwise
