#pragma once

// Hands the tiles of a step's prompts out to blocks that stay.

#include "cuda/attention/attention.cuh"

namespace shardwise::cuda {

struct HeadTile {
  QueryTile tile;
  int head;  // Negative after the last.
};

/// Tiles go by section of heads, whose keys and values then stay in L2, and by sequence. A sequence's later tiles see
/// more keys, and so come first. A whole warp makes each call.
template <int kRows>
class TileQueue {
 public:
  /// `taken` is zero between launches.
  __device__ TileQueue(const AttentionArguments& arguments, int section_heads, int* taken)
      : step_(arguments.step),
        heads_(arguments.layer.heads.size()),
        section_heads_(section_heads),
        taken_(reinterpret_cast<unsigned*>(taken)),
        index_(static_cast<int>(blockIdx.x)),
        sequence_(step_.decode_sequences) {
#pragma unroll 1
    for (int first = sequence_; first < step_.sequence_count; first += kWarp) tiles_ += tiles_of(first + lane_index());
    tiles_ = __reduce_add_sync(kAllLanes, tiles_);
  }

  /// Once for each tile, after pdl_wait(). The last of all such calls leaves the count at zero.
  __device__ void ask_for_next() {
    if (lane_index() == 0) index_ = static_cast<int>(gridDim.x + atomicInc(taken_, tiles_ * heads_ - 1));
  }

  __device__ HeadTile take() {
    const int index = __shfl_sync(kAllLanes, index_, 0);
    if (index >= tiles_ * heads_) return {{step_, {}, 0, kRows}, -1};
    const int first_head = index / (tiles_ * section_heads_) * section_heads_;
    const int width = min(section_heads_, heads_ - first_head);
    const int within = index - first_head * tiles_;
    const int wanted = within / width;
    if (wanted < earlier_) {
      sequence_ = step_.decode_sequences;
      earlier_ = 0;
    }
    for (;; sequence_ += kWarp) {
      const int end = earlier_ + running_sum(tiles_of(sequence_ + lane_index()));
      const int passed = __popc(__ballot_sync(kAllLanes, end <= wanted));
      const int found = __shfl_sync(kAllLanes, end, min(passed, kWarp - 1));
      if (passed < kWarp)
        return {{step_, step_.sequences[sequence_ + passed], found - 1 - wanted, kRows}, first_head + within % width};
      earlier_ = found;
    }
  }

 private:
  __device__ int tiles_of(int sequence) const {
    return sequence < step_.sequence_count ? ceil_div(step_.sequences[sequence].size(), kRows) : 0;
  }

  const Step& step_;
  int heads_;
  int section_heads_;
  unsigned* taken_;
  int index_;
  int tiles_ = 0;    // For one head.
  int sequence_;     // Where the search goes on,
  int earlier_ = 0;  // and the tiles before that.
};

}  // namespace shardwise::cuda
