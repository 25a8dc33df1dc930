#pragma once

// What follows a warpgroup's sums on Hopper, if its block stays. The results go to shared memory as [token][output],
// and the copy engine takes them from there while the next tile is at work.

#include "cuda/hopper/copies.cuh"
#include "cuda/hopper/warpgroup.cuh"
#include "cuda/kernels/activation.cuh"

namespace shardwise::cuda {

/// Calls `visit` with `value` as a constant. It must be from kLow to kHigh.
template <int kLow, int kHigh, class Visitor>
__device__ __forceinline__ void with_constant(int value, Visitor visit) {
  if constexpr (kLow == kHigh) {
    visit(std::integral_constant<int, kLow>{});
  } else if (constexpr int kMiddle = (kLow + kHigh) / 2; value <= kMiddle) {
    with_constant<kLow, kMiddle>(value, visit);
  } else {
    with_constant<kMiddle + 1, kHigh>(value, visit);
  }
}

struct TileOutput {
  static constexpr int kStagingBytes = sizeof(float) * FloatingMap::kRows * kGroupRows;  // For a warpgroup.

  FloatingMap map;
  Rows rows;
  const float* token_scales = nullptr;
  bool adds = false;

  TileOutput() = default;
  TileOutput(const Linear& layer, Rows out, bool adds)
      : map(out, layer.gated || out.dtype == DType::Float32 ? kGroupRows / 2 : kGroupRows), rows(out), adds(adds) {}
};

/// For 64 outputs. It is made before their sums are, and loads what it will need first. Tokens go 64 at a time through
/// a loop, so that there is code for every activation.
template <class T, bool kScalesTokens>
class TileStore {
 public:
  __device__ __forceinline__ TileStore(const Linear& layer, const TileOutput& out, ExpertTile tokens, int output)
      : layer_(layer), out_(out), tokens_(tokens), output_(output) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int own = min(output + 16 * warp() + 8 * side + lane_index() / 4, layer.outputs() - 1);
      biases_[side] = layer.bias != nullptr
                          ? reinterpret_cast<const T*>(layer.bias)[tokens.expert * layer.outputs_each + own]
                          : T(0.0F);
    }
    load_scales(0);
  }

  /// The warpgroup has `barrier` to itself.
  template <int kTiles>
  __device__ __forceinline__ void finish(const float (&sums)[kTiles][4], uint32_t staging, int barrier) {
    const int columns = layer_.gated ? kGroupRows / 2 : kGroupRows;
    const bool is_float = out_.rows.dtype == DType::Float32;
    const int bytes = kTokens * columns * (is_float ? 4 : 2);
#pragma unroll 1
    for (int first = 0, used = 0; first < tokens_.count;
         first += kTokens, used = (used + bytes) % TileOutput::kStagingBytes) {
      Side low;
      Side high;
      with_constant<0, kTiles / 8 - 1>(first / kTokens,
                                       [&](auto part) { take(sums + 8 * decltype(part)::value, low, high); });
      load_scales(first + kTokens);
      if (layer_.gated) {
        apply_gate(layer_, low, high);
      } else if (layer_.activation != Activation::None) {
        activate(layer_.activation, low);
        activate(layer_.activation, high);
      }
      if (used == 0) {
        wait_for_stores();
        sync_at<kWarpgroup>(barrier);
      }
      const int piece = layer_.gated ? warp() : 2 * warp();
      is_float ? stage_floats(low, staging + used, piece) : stage(low, staging + used, piece);
      if (!layer_.gated)
        is_float ? stage_floats(high, staging + used, piece + 1) : stage(high, staging + used, piece + 1);
      publish_shared();
      sync_at<kWarpgroup>(barrier);
      if (const int box = warp(); lane_index() == 0 && box * kBoxBytes < bytes) {
        FloatingBox(out_.map, out_.rows.at(tokens_.first + first, 0), tokens_.count - first,
                    (layer_.gated ? output_ / 2 : output_) + box * kGroupRows / 2)
            .store(staging + used + box * kBoxBytes, out_.adds);
      }
    }
  }

 private:
  static constexpr int kTokens = FloatingMap::kRows;
  static constexpr int kBoxBytes = kTokens * kPanelRowBytes;  // At most.

  /// Of output g or g + 8 of the warp: tokens 2t and 2t + 1 of each eight.
  using Side = Float4[kTokens / 16];

  static __device__ int warp() { return warp_index() % 4; }

  __device__ __forceinline__ void load_scales(int first) {
#pragma unroll
    for (int i = 0; i < 2 && kScalesTokens; ++i)
      scales_[i] = out_.token_scales[tokens_.first + min(first + i * kWarp + lane_index(), tokens_.count - 1)];
  }

  __device__ __forceinline__ void take(const float (*sums)[4], Side& low, Side& high) const {
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const float scale =
          kScalesTokens ? __shfl_sync(kAllLanes, scales_[i / 8], i / 2 % 4 * 8 + lane_index() % 4 * 2 + i % 2) : 1;
      low[i / 4].at[i % 4] = fmaf(sums[i / 2][i % 2], scale, static_cast<float>(biases_[0]));
      high[i / 4].at[i % 4] = fmaf(sums[i / 2][2 + i % 2], scale, static_cast<float>(biases_[1]));
    }
  }

  /// `piece` counts the eights of outputs.
  __device__ __forceinline__ void stage(const Side& side, uint32_t to, int piece) const {
    const int token = lane_index();
    const int row_bytes = layer_.gated ? kPanelRowBytes / 2 : kPanelRowBytes;
    to += token * row_bytes + (piece ^ (layer_.gated ? token / 2 % 4 : token % 8)) * 16;
#pragma unroll
    for (int i = 0; i < kTokens / 16; i += 2, to += kWarp * row_bytes) {
      const auto pair = [&](int j) {
        return pack_pair<T>(side[i + j / 2].at[j % 2 * 2], side[i + j / 2].at[j % 2 * 2 + 1]);
      };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(pair(0)),
                   "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                   : "memory");
    }
  }

  static __device__ __forceinline__ void stage_floats(const Side& side, uint32_t to, int piece) {
    const int column = piece % 4 * 8 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const int token = lane_index() % 4 * 2 + i % 2;
      const uint32_t place = piece / 4 * kBoxBytes + (i / 2 * 8 + token) * kPanelRowBytes + (4 * column ^ 16 * token);
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(to + place), "f"(side[i / 4].at[i % 4]) : "memory");
    }
  }

  const Linear& layer_;
  const TileOutput& out_;
  ExpertTile tokens_;
  int output_;
  T biases_[2];
  float scales_[2] = {};  // Lane i has those of tokens i and i + 32.
};

}  // namespace shardwise::cuda
