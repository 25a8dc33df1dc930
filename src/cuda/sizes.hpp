#pragma once

// What the CUDA back end allocates. It needs no CUDA header, so that any build can plan for a GPU.

#include <algorithm>

#include "backend/backend.hpp"
#include "cuda/comm/layout.hpp"

namespace shardwise::cuda {

inline constexpr int kMaxBatchedTokens = 2048;  // Enough for a dense product to come near its full rate.
inline constexpr int kMaxGraphRows = 256;       // Larger steps take long enough to hide their launches.
inline constexpr int kStepsInFlight = 2;
inline constexpr int kGateGroup = 8;                     // Gate and up rows fill the two halves of a 16-row tile.
inline constexpr size_t kBlasWorkspaceBytes = 32 << 20;  // What NVIDIA recommends for Hopper.

inline BackendTraits usual_traits(DType dtype) {
  return {.activations = dtype,
          .gate_group = kGateGroup,
          .max_batched_tokens = kMaxBatchedTokens,
          .steps_in_flight = kStepsInFlight};
}

inline constexpr int kPlainSmallM = 8;  // Up to here no card uses cuBLASLt.

/// Keys in a chunk of decode attention. They fill 64 registers a thread at most, which lets two blocks share a
/// multiprocessor.
SHARDWISE_SHARED constexpr int chunk_keys(int head_size) { return head_size > 128 ? 128 : 256; }

inline constexpr int kResultTail = 2;  // A chunk's result is its output, then its largest score and its total weight.

inline constexpr int kSpareResults = 132;  // For wide attention, whose few rows share their keys out more finely.
inline constexpr int kWideQueries = 32;    // That one of its blocks takes.

// What the kernels can hold in their registers.
inline constexpr int kMaxHidden = 20480;
inline constexpr int kMaxUsualHeadSize = 256;
inline constexpr int kMaxHeadSize = 512;  // Also of a latent.
inline constexpr int kMaxKeySize = 576;   // A latent with its rotary key.
inline constexpr int kMaxScanSize = 256;  // Of a recurrent head's keys, and of its values.
inline constexpr int kMaxScanState = 16384;

inline constexpr int kMaxIndexHeadSize = 256;

inline constexpr int kSparseBlocks = 264;  // Few rows of sparse attention share their keys out among so many.
inline constexpr int kSparseHeads = 16;    // That one of those takes.

// What the fused StreamGate takes.
inline constexpr int kGatedRows = 4;
inline constexpr int kGatedSlices = 16;    // Of the streams' columns.
inline constexpr int kGatedOutputs = 528;  // The gate's rank, the write weights and a sum of squares.

inline constexpr int kScanChunk = 64;  // Tokens.

/// What a chunked scan keeps of a token: its convolved inputs, and for each head two rows of weights and four factors.
inline size_t scan_chunk_bytes(const Scan& layer) {
  return sizeof(uint16_t) * (layer.gate_column(0) + 2 * kScanChunk * layer.heads.size()) +
         4 * sizeof(float) * layer.heads.size();
}

// Offloading.
inline constexpr int kLandingBands = 5;        // That may be on their way to the GPU, ahead of their products.
inline constexpr int kMostBandItems = 1024;    // Experts in a band.
inline constexpr size_t kBandAlignment = 256;  // Of its scales and its bias.
inline constexpr int kMostHostRows = 256;      // That the CPU multiplies by one weight.
inline constexpr int kMostHostSlots = 4096;    // The rows of all experts together.
inline constexpr size_t kHostChannelFloats = 8 << 20;

/// What a rank that offloads takes of the host beside the weights, at most: the channel, and the CPU's scratch.
inline constexpr size_t kHostWorkspaceBytes = 5 * sizeof(float) * kHostChannelFloats;

/// What a process takes of a card beside its allocations: the context, loaded kernels, their stacks and graphs.
inline constexpr size_t kRuntimeBytes = 700'000'000;

struct StreamingBytes {
  size_t band = 0;
  size_t experts = 0;
  size_t tiles = 0;

  StreamingBytes(const StepSize& size, const ScratchShape& shape) {
    if (shape.band_bytes == 0) return;
    band = shape.band_bytes + 2 * kBandAlignment;
    experts = sizeof(int32_t) * kMostBandItems;
    tiles = sizeof(ExpertTile) * size.rows * shape.slots_each;
  }

  size_t total() const { return (kLandingBands + 1) * band + experts + tiles; }
};

struct ScratchBytes {
  size_t gated_product = 0;
  size_t expanded = 0;
  size_t fp8_inputs = 0;
  size_t chunk_results = 0;
  size_t chunk_arrivals = 0;
  size_t scan_chunks = 0;
  size_t key_scores = 0;
  size_t sparse_results = 0;
  size_t stream_sums = 0;

  ScratchBytes(const StepSize& size, const ScratchShape& shape, DType dtype, bool tensor_cores) {
    if (size.rows > kPlainSmallM) {
      constexpr size_t kExpandedValues = 16 << 20;
      gated_product = size_of(dtype) * size.rows * shape.gated_outputs;
      expanded =
          size_of(dtype) * min_of(shape.quantized_values, max_of(kExpandedValues, size_t{kTile} * shape.widest_input));
    }
    key_scores = sizeof(float) * score_floats(size.rows, size.pages / shape.cache_groups, shape.choice_ratio);
    if (shape.gates_streams) stream_sums = sizeof(float) * kGatedRows * kGatedSlices * kGatedOutputs;
    if (!tensor_cores) return;
    if (shape.sparse_bytes > 0)
      sparse_results = sizeof(float) * kSparseBlocks * kSparseHeads * (shape.head_stride + kResultTail);
    if (shape.widest_fp8_input > 0)
      fp8_inputs = (round_up(shape.widest_fp8_input, 32) + sizeof(float)) * size.rows * shape.slots_each;
    scan_chunks = scan_chunk_bytes(shape.scan) * size.rows;
    const int entries = size.pages / shape.cache_groups;
    const int sequences = min_of(size.rows, entries);
    const bool is_wide = shape.has_latents || shape.head_stride > kMaxUsualHeadSize;
    const size_t chunks =
        max_of(entries / (chunk_keys(shape.head_stride) / kPageTokens) + sequences + 1, is_wide ? kSpareResults : 0);
    const size_t results = max_of(chunks * shape.heads, size.run_pages > 0 ? results_of_runs(size, shape) : 0);
    chunk_results = sizeof(float) * results * (shape.head_stride + kResultTail);
    chunk_arrivals = sizeof(int) * sequences * shape.heads;
  }

 private:
  /// With drafts, each chunk has a result for every row of the longest run.
  static size_t results_of_runs(const StepSize& size, const ScratchShape& shape) {
    const int entries = size.run_pages / shape.cache_groups;
    const size_t chunks = entries / (chunk_keys(shape.head_stride) / kPageTokens) +
                          min_of(entries, kMaxDecodeRun * size.outputs) + kMaxDecodeRun;
    return max_of<size_t>(chunks * shape.heads, size_t{kSpareResults} * kWideQueries);
  }
};

/// All of a rank's workspace but its activations and a few kilobytes, on a card of sm_80 or later with peer access.
inline size_t bytes_for(const CollectivePlan& plan, int rank, const StepSize& size, const ScratchShape& shape,
                        const CollectiveSize& exchanged, DType dtype) {
  const ScratchBytes scratch(size, shape, dtype, dtype != DType::Float32);
  return kBlasWorkspaceBytes + scratch.gated_product + scratch.expanded + scratch.fp8_inputs + scratch.chunk_results +
         scratch.chunk_arrivals + scratch.scan_chunks + scratch.key_scores + scratch.sparse_results +
         scratch.stream_sums + StreamingBytes(size, shape).total() +
         (plan.ranks() > 1 ? SymmetricLayout::of(plan, exchanged, Medium::PeerMemory).bytes
                           : plan.shares[rank].partials_bytes(exchanged.rows * exchanged.terms, exchanged.hidden));
}

}  // namespace shardwise::cuda
