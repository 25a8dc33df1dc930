#pragma once

#include <algorithm>

#include "cuda/sizes.hpp"

namespace shardwise::cuda {

/// Some outputs of some items: experts, or the tiles that name them. A dense matrix is one item.
struct Band {
  Range items;
  Range outputs;
};

/// Cuts an offloaded product into bands that fit a buffer, with their scales and biases. A band of experts is one run
/// of the matrix, since only a lone item is ever cut by its outputs.
class Bands {
 public:
  Bands(const Linear& layer, int items, size_t bytes) : items_(items), outputs_(layer.outputs()) {
    constexpr int kWideTile = 256;  // Of the kernels for many rows.
    const size_t row_bytes = layer.weight.row_bytes() + sizeof(float) * (layer.weight.scales.count + 1);
    const auto rows = static_cast<int>(std::min<size_t>(bytes / row_bytes, 1 << 30));
    const int unit = rows >= 4 * kWideTile ? kWideTile : 2 * kTile;
    items_each_ = even_share(items, std::clamp(rows / outputs_, 1, kMostBandItems));
    outputs_each_ = rows >= outputs_ ? outputs_ : round_up(even_share(outputs_, rows / unit * unit), unit);
  }

  int count() const { return ceil_div(items_, items_each_) * across(); }

  Band operator[](int index) const {
    const int item = index / across() * items_each_;
    const int output = index % across() * outputs_each_;
    return {{item, std::min(item + items_each_, items_)}, {output, std::min(output + outputs_each_, outputs_)}};
  }

 private:
  int across() const { return ceil_div(outputs_, outputs_each_); }

  int items_;
  int outputs_;
  int items_each_ = 1;
  int outputs_each_ = 0;
};

/// A dense matrix counts as one.
inline int count_experts(const Linear& layer) { return layer.weight.outputs / layer.outputs(); }

}  // namespace shardwise::cuda
