#pragma once

// The variants of an operation that a model's spec chooses and a kernel implements.

#include <cstdint>

namespace shardwise {

enum class NormKind : uint8_t { Layer, Rms };

enum class Activation : uint8_t { None, Relu, ReluSquared, Gelu, GeluTanh, QuickGelu, Silu };

/// Which dimensions of a head rotate together.
enum class RotaryLayout : uint8_t {
  Halves,       // i with i + pairs
  Interleaved,  // 2i with 2i + 1
};

/// How rotary frequencies follow a sequence's length, once that passes a threshold.
enum class RotaryScaling : uint8_t {
  Fixed,
  Dynamic,   // Their base grows with it.
  Switched,  // Others take over, and a sequence that is being generated is run again with those.
};

enum class RouterScore : uint8_t { Softmax, Sigmoid, SqrtSoftplus };

/// How the keys of a group of tokens become one.
enum class KeyPooling : uint8_t {
  Mean,
  Gated,        // Each dimension is weighed by a softmax, over the group, of a gate and a learned bias.
  Overlapping,  // The same over the group before too. A token has one key and gate for either group, the later's first.
};

/// How a token changes a head's state S, which has first decayed.
enum class ScanRule : uint8_t {
  GatedDelta,  // S += k (strength * (v - S'k))', with q and k of unit length. Each head is normed and then gated.
  Mamba2,      // S += k (step * v)'. The output, with a share of v, is gated and then normed by key head.
};

}  // namespace shardwise
