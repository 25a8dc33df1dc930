// The two thin products of LoRA adapters. A task takes one tile of rows, which share their factors.

#include <algorithm>
#include <functional>

#include "cpu/backend.hpp"

namespace shardwise::cpu {
namespace {

constexpr int kExpandedOutputs = 8 * kTaskOutputs;  // In one task.

std::span<const int32_t> rows_in(const AdapterTile& tile) { return std::span(tile.rows).first(tile.count); }

/// Leaves the sum of a tile's parts in the first.
void join_parts(const Expansion& job, const AdapterTile& tile) {
  const int width = job.factors.chunks_of(tile.adapter).size() * kChunkRank;
  for (const int row : rows_in(tile)) {
    float* sum = job.shrunk.first.row<float>(row);
    for (int part = 1; part < job.shrunk.count; ++part)
      std::transform(sum, sum + width, job.shrunk.part(part).row<float>(row), sum, std::plus{});
  }
}

/// Adds a tile's term to the panel of sums that starts at `output`.
void add_to_panel(const Kernels& kernels, const Expansion& job, const AdapterTile& tile, int output) {
  const AdapterFactors& factors = job.factors;
  const int column = job.gated ? output / (2 * kPanel) * kPanel : output;
  int segment = job.gated ? output / kPanel % 2 : 0;
  while (!factors.segments[segment].contains(column)) ++segment;
  const Range columns = factors.segments[segment];
  const AdapterFactors::Place place = factors.place_of(tile.adapter, segment);
  int row = place.first_row + column - columns.begin;
  for (int chunk = place.chunks.begin; chunk < place.chunks.end; ++chunk, row += columns.size()) {
    kernels.add_panel({.panel = factors.b.rows(row, kPanel),
                       .inputs = {0, kChunkRank},
                       .tile = &tile,
                       .in = job.shrunk.first.columns(chunk * kChunkRank, kChunkRank),
                       .out = job.sums.columns(output, kPanel)});
  }
}

void activate_row(const Kernels& kernels, const Expansion& job, int row, Range outputs) {
  LinearTask task{.in = job.sums.rows(row, 1),
                  .layer = {.activation = job.activation,
                            .gated = job.gated,
                            .gate_limit = job.gate_limit,
                            .up_offset = job.up_offset},
                  .outputs = outputs,
                  .out = job.out.rows(row, 1),
                  .scratch = job.sums.row<float>(row) + outputs.begin};
  kernels.write_outputs(task, 0);
}

}  // namespace

void CpuBackend::shrink(const Shrinking& job) {
  const int slices = job.shrunk.count;
  pool_.for_each(job.tiles.count * slices, [&](int task, int) {
    const AdapterTile& tile = job.tiles.tiles[task / slices];
    const Range chunks = job.factors.chunks_of(tile.adapter);
    for (int chunk = chunks.begin; chunk < chunks.end; ++chunk) {
      const Rows out = job.shrunk.part(task % slices).columns((chunk - chunks.begin) * kChunkRank, kChunkRank);
      for (const int row : rows_in(tile)) std::fill_n(out.row<float>(row), kChunkRank, 0.0F);
      for (const Range& run : job.slices[task % slices].runs)
        kernels_.add_panel({job.factors.a.rows(chunk * kChunkRank, kChunkRank), run, &tile, job.in, out});
      for (const int row : rows_in(tile)) {
        for (float& value : std::span(out.row<float>(row), kChunkRank)) value *= job.factors.scales[chunk];
      }
    }
  });
}

void CpuBackend::expand(const Expansion& job) {
  if (job.shrunk.count > 1)
    pool_.for_each(job.tiles.count, [&](int tile, int) { join_parts(job, job.tiles.tiles[tile]); });
  const int blocks = ceil_div(job.sums.width, kExpandedOutputs);
  pool_.for_each(job.tiles.count * blocks, [&](int task, int) {
    const AdapterTile& tile = job.tiles.tiles[task / blocks];
    const int first = task % blocks * kExpandedOutputs;
    const Range outputs{first, std::min(first + kExpandedOutputs, job.sums.width)};
    for (int output = outputs.begin; output < outputs.end; output += kPanel) add_to_panel(kernels_, job, tile, output);
    if (!job.activates()) return;
    for (const int row : rows_in(tile)) activate_row(kernels_, job, row, outputs);
  });
}

}  // namespace shardwise::cpu
