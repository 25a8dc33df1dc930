#pragma once

#include "cuda/offload/bands.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

// Streaming.

/// The tiles whose experts are in a band, with those experts renumbered by their places in it.
struct BandTiles {
  ExpertTiles all;
  Range items;
  bool items_are_tiles = false;  // The band then holds only experts that have tokens.
  ExpertTile* tiles = nullptr;   // Those in use come first, unless the items are tiles with gaps.
  int count = 0;
  int32_t* experts = nullptr;  // The expert for each place, or -1.
};

void select_tiles(Stream& stream, const BandTiles& job);

/// Copies a band from the CPU's layout into the GPU's. It may read across the bus.
struct Repacking {
  Matrix from;
  int skipped = 0;  // Rows of the whole matrix that come before those of `from`.
  bool has_pairs = false;
  int outputs_each = 0;
  Band band;
  const int32_t* experts = nullptr;  // Those of BandTiles, or null for a dense matrix.
  Matrix to;
  Vector bias = nullptr;  // All experts'.
  std::byte* gathered_bias = nullptr;
};

/// Later kernels start only once it has ended, since they fetch their weights before they wait.
void repack(Stream& stream, const Repacking& job);

// Products on the CPU.

/// One product, or an MLP's two. See MlpProducts.
struct HostJob {
  Linear first;
  Linear second;  // Its matrix is null if there is none.
  int lead = 0;
  int rows = 0;

  static int result_width(const Linear& layer) { return layer.outputs() / (layer.gated ? 2 : 1); }
  int result_width() const { return result_width(second.weight.data != nullptr ? second : first); }
};

/// In pinned memory. The GPU posts a job only once the one before is done.
struct Mailbox {
  alignas(128) uint64_t posted = 0;  // Counts jobs.
  alignas(128) uint64_t done = 0;
  alignas(128) HostJob job;
};

/// On the device. Kernels count the jobs, so that a graph can be replayed.
struct JobCounter {
  uint64_t posted = 0;
  unsigned blocks_done = 0;
};

/// All but the counter lie in pinned memory.
struct HostChannel {
  Mailbox* mailbox = nullptr;
  JobCounter* counter = nullptr;
  ExpertTile* tiles = nullptr;
  float* bias = nullptr;  // Of the first product. Only that of experts with tokens is filled in.
  float* inputs = nullptr;
  float* results = nullptr;
};

void post_job(Stream& stream, const HostChannel& channel, const HostJob& job, Rows in);

/// Waits in a kernel for the last job's results.
void collect_job(Stream& stream, const HostChannel& channel, Rows out);

}  // namespace shardwise::cuda
