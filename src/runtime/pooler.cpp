#include "runtime/pooler.hpp"

#include <algorithm>
#include <cmath>

namespace shardwise {

void Pooler::add(int position, std::span<const float> row) {
  if (position < next_) return;
  next_ = position + 1;
  const bool is_first = values_.empty();
  values_.resize(row.size());
  const auto fold = [&](auto combine) { std::ranges::transform(values_, row, values_.begin(), combine); };
  switch (pooling_) {
    case Pooling::Mean:
    case Pooling::WeightedMean: {
      const double weight = pooling_ == Pooling::Mean ? 1 : position + 1;
      weight_ += weight;
      return fold([&](double sum, double value) { return sum + weight * value; });
    }
    case Pooling::Max:  // NaN stays, as it does in a mean.
      fold([&](double most, double value) { return is_first || value > most || std::isnan(value) ? value : most; });
      break;
    case Pooling::None:
    case Pooling::First:
    case Pooling::Last:
      if (is_first || pooling_ == Pooling::Last) std::ranges::copy(row, values_.begin());
      break;
  }
  weight_ = 1;
}

std::vector<float> Pooler::result() const {
  std::vector<float> row(values_.size());
  std::ranges::transform(values_, row.begin(), [&](double value) { return static_cast<float>(value / weight_); });
  return row;
}

}  // namespace shardwise
