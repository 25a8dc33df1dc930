// Brings a band of an offloaded matrix from the layout of cpu/kernels.hpp into that of the GPU's products.

#include "cuda/gemm/tiles.hpp"
#include "cuda/kernels/common.cuh"
#include "cuda/offload/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kRepackThreads = 256;
constexpr int kChunkBytes = 8 << 10;  // A block's share, which it reads in the order of its addresses.
constexpr int kChunkPieces = kChunkBytes / sizeof(uint4);
constexpr int kChunkRowBytes = kChunkBytes / kTile;

__global__ void select_tiles_kernel(const BandTiles job) {
  __shared__ int used;
  begin_kernel();
  if (job.items_are_tiles) {
    const ExpertTile* tiles = job.all.tiles + job.items.begin;
    for (int index = thread_index(); index < job.count; index += kRepackThreads) {
      const ExpertTile tile = tiles[index];
      int place = index;  // An expert's tiles are neighbours, and share its weights.
      while (place > 0 && tile.count > 0 && tiles[place - 1].count > 0 && tiles[place - 1].expert == tile.expert)
        --place;
      job.tiles[index] = {place, tile.first, tile.count};
      job.experts[index] = tile.count > 0 && place == index ? tile.expert : -1;
    }
    return;
  }
  if (thread_index() == 0) used = 0;
  for (int index = thread_index(); index < job.count; index += kRepackThreads) job.tiles[index] = {};
  for (int index = thread_index(); index < job.items.size(); index += kRepackThreads)
    job.experts[index] = job.items.begin + index;
  __syncthreads();
  for (int index = thread_index(); index < job.all.count; index += kRepackThreads) {
    const ExpertTile tile = job.all.tiles[index];
    if (tile.count > 0 && job.items.contains(tile.expert))
      job.tiles[atomicAdd(&used, 1)] = {tile.expert - job.items.begin, tile.first, tile.count};
  }
}

/// Up to a chunk, by a whole block. Both loads are in flight at once.
__device__ void copy_chunk(const void* from, void* to, int bytes) {
  constexpr int kEach = kChunkPieces / kRepackThreads;
  const int count = bytes / int{sizeof(uint4)};
  uint4 pieces[kEach] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int index = thread_index() + i * kRepackThreads;
    if (index < count) pieces[i] = static_cast<const uint4*>(from)[index];
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int index = thread_index() + i * kRepackThreads;
    if (index < count) static_cast<uint4*>(to)[index] = pieces[i];
  }
  __syncthreads();
}

/// `Bits` is one element, or a pair that stays together.
template <class Bits>
__device__ void repack_panel(const Matrix& from, const Matrix& to, uint4* chunk) {
  constexpr int kInPiece = sizeof(uint4) / sizeof(Bits);
  const auto row_bytes = static_cast<int>(from.row_bytes());
  const int chunks = ceil_div(row_bytes, kChunkRowBytes);
  const ptrdiff_t panel = ptrdiff_t{blockIdx.x / chunks} * kTile * row_bytes;
  const int start = static_cast<int>(blockIdx.x) % chunks * kChunkRowBytes;
  const int bytes = min(kChunkRowBytes, row_bytes - start);
  copy_chunk(from.data + panel + start * kTile, chunk, bytes * kTile);
  const int row = thread_index() % kTile;
  auto* pieces = reinterpret_cast<Pack<Bits, kInPiece>*>(to.data + panel + ptrdiff_t{row} * row_bytes + start);
  for (int piece = thread_index() / kTile; piece < bytes / int{sizeof(uint4)}; piece += kRepackThreads / kTile) {
    Pack<Bits, kInPiece> values;
#pragma unroll
    for (int i = 0; i < kInPiece; ++i)
      values.at[i] = reinterpret_cast<const Bits*>(chunk)[(piece * kInPiece + i) * kTile + row];
    pieces[piece] = values;
  }
}

/// A row's word in the GPU's order of codes, from a tile of the CPU's. See trade_pairs.
__device__ uint32_t word_of_tile(const uint32_t* tile, int bits, int row, int word) {
  if (bits == 8) return tile[word * kTile + row];
  uint32_t traded = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    traded |= (tile[(word / 4 * 4 + i) * kTile + row] >> 4 * (word % 4) & 0x000f000f) << 4 * i;
  return traded;
}

SHARDWISE_SHARED int tiles_in_chunk(BlockFormat format) { return kChunkBytes / format.tile_bytes(); }

__device__ void repack_tiles(const Matrix& from, const Matrix& to, uint4* chunk, uint4* moved) {
  const BlockFormat format = blocks_of(from.format);
  const int first = static_cast<int>(blockIdx.x) * tiles_in_chunk(format);
  const int count = min(tiles_in_chunk(format), from.outputs / kTile * from.width() - first);
  const ptrdiff_t start = ptrdiff_t{first} * format.tile_bytes();
  copy_chunk(from.data + start, chunk, count * format.tile_bytes());
  const int row = lane_index() % kTile;
  for (int tile = warp_index(); tile < count; tile += kRepackThreads / kWarp) {
    const auto* source = reinterpret_cast<const uint32_t*>(chunk) + tile * format.tile_bytes() / 4;
    auto* target = reinterpret_cast<uint32_t*>(moved) + tile * format.tile_bytes() / 4;
    for (int word = lane_index() / kTile; word < format.words(); word += kWarp / kTile)
      target[place_of_word(format, row, word)] = word_of_tile(source, format.bits, row, word);
    const auto* scales = reinterpret_cast<const uint8_t*>(source) + format.tile_scales();
    auto* placed = reinterpret_cast<uint8_t*>(target) + format.tile_scales();
    const int size = format.scale_bytes();
    for (int group = lane_index() / kTile; group < format.groups(); group += kWarp / kTile) {
      for (int i = 0; i < size; ++i)
        placed[size * place_of_scale(format, row, group) + i] = scales[size * (group * kTile + row) + i];
    }
  }
  __syncthreads();
  copy_chunk(moved, to.data + start, count * format.tile_bytes());
}

/// Copies chunk `index` of an array.
__device__ void copy_part(const void* from, void* to, int64_t bytes, int index) {
  const int64_t start = int64_t{index} * kChunkBytes;
  copy_chunk(static_cast<const std::byte*>(from) + start, static_cast<std::byte*>(to) + start,
             static_cast<int>(min_of<int64_t>(bytes - start, kChunkBytes)));
}

/// Along x come an item's codes, then its group scales, and then its bias.
__global__ void __launch_bounds__(kRepackThreads)
    repack_kernel(const Repacking job, int code_chunks, int scale_chunks) {
  extern __shared__ uint4 chunk[];  // Two of them for codes.
  begin_kernel();
  const auto place = static_cast<int>(blockIdx.y);
  const int expert = job.experts != nullptr ? job.experts[place] : 0;
  if (expert < 0) return;
  const int count = job.band.outputs.size();
  const int row = expert * job.outputs_each + job.band.outputs.begin;
  const Matrix from = job.from.rows(row - job.skipped, count);
  const Matrix to = job.to.rows(place * count, count);
  const int index = static_cast<int>(blockIdx.x) - code_chunks;
  if (index >= scale_chunks) {
    const auto element = static_cast<int64_t>(size_of(from.dtype));
    copy_part(job.bias + element * row, job.gathered_bias + element * place * count, element * count,
              index - scale_chunks);
  } else if (index >= 0) {
    copy_part(from.scales.data, const_cast<float*>(to.scales.data), int64_t{sizeof(float)} * count * from.scales.count,
              index);
  } else if (from.is_quantized()) {
    repack_tiles(from, to, chunk, chunk + kChunkPieces);
  } else if (job.has_pairs || from.dtype == DType::Float32) {
    repack_panel<uint32_t>(from, to, chunk);
  } else {
    repack_panel<uint16_t>(from, to, chunk);
  }
}

}  // namespace

void select_tiles(Stream& stream, const BandTiles& job) {
  stream.launch(select_tiles_kernel, {dim3(1), kRepackThreads}, job);
}

void repack(Stream& stream, const Repacking& job) {
  const Matrix& from = job.from;
  const int count = job.band.outputs.size();
  const auto chunks = [&](size_t row_bytes) {
    return static_cast<int>(ceil_div<size_t>(row_bytes * count, kChunkBytes));
  };
  const int codes = from.is_quantized() ? ceil_div(count / kTile * from.width(), tiles_in_chunk(blocks_of(from.format)))
                                        : count / kTile * ceil_div(static_cast<int>(from.row_bytes()), kChunkRowBytes);
  const int scales = chunks(sizeof(float) * from.scales.count);
  const int biases = job.bias != nullptr ? chunks(size_of(from.dtype)) : 0;
  const size_t shared = size_t{kChunkBytes} * (from.is_quantized() ? 2 : 1);
  stream.launch(repack_kernel, {dim3(codes + scales + biases, job.band.items.size()), kRepackThreads, shared}, job,
                codes, scales);
  stream.fence();
}

}  // namespace shardwise::cuda
