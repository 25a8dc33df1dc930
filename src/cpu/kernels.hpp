#pragma once

// The CPU kernels' interface. Their source, in kernels/, is compiled once for each instruction set.
//
// Activations are float32. A packed matrix is a list of panels of kPanel outputs, each stored input by
// input: [outputs / kPanel][inputs][kPanel]. Every output is then one chain of multiply-adds over the inputs
// in order, whatever the batch, the thread count and the vector width.
//
// Processors with bfloat16 products take two inputs at once. For them a bfloat16 panel is [inputs / 2][kPanel][2], and
// a linear layer's inputs are rounded to bfloat16 first. AMX can also take float16 weights, by splitting both operands
// into pairs of bfloat16 values.
//
// A tile of a quantised matrix is [words][kPanel] and then [groups][kPanel]. Its inputs are WholeInputs or
// ByteInputs, or float32 for Fp8, unless its codes are expanded to bfloat16.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "backend/ops.hpp"
#include "backend/recurrent.hpp"
#include "backend/sparse.hpp"

namespace shardwise::cpu {

inline constexpr int kPanel = 16;
inline constexpr int kTaskOutputs = 64;     // Outputs in one task of a linear layer.
inline constexpr int kTaskRows = 256;       // The most rows in one.
inline constexpr int kWidenedInputs = 128;  // Of the block of weights that is widened at once.
inline constexpr int kSlabInputs = 32;      // What one instruction of AMX sums.
inline constexpr int kSlabOutputs = 256;    // The most outputs in a task whose inputs lie in slabs.
inline constexpr int kAttentionRows = 48;   // The most queries in one task of attention.

/// AMX reads whole tiles: this many rows beyond a task's inputs, and this many zeros after each row.
inline constexpr int kSpareRows = 16;
inline constexpr int kSpareInputs = 32;  // A cache line, which also keeps rows in different sets of the cache.

/// The inputs of a span: those of one block that share the weights' scales, or the part of them that a leaf has.
struct WholeSpan {
  float scale;
  uint32_t negated_sum;  // Of the whole numbers, if the weights have zero points.
};

/// A row of inputs as 16-bit whole numbers, and then room for a WholeSpan for every kPanel inputs, of which each span
/// uses its first. For float32 models a second plane holds what the first has missed.
struct WholeInputs {
  static constexpr int kHeaderSize = sizeof(WholeSpan) / sizeof(int16_t);

  int width;
  int planes;

  SHARDWISE_SHARED static WholeInputs of(const Matrix& matrix) {
    return {matrix.inputs, matrix.dtype == DType::Float32 ? 2 : 1};
  }

  // These count 16-bit elements.
  SHARDWISE_SHARED ptrdiff_t plane_size() const { return span_at(width); }
  SHARDWISE_SHARED ptrdiff_t span_at(int input) const { return width + input / kPanel * kHeaderSize; }
  SHARDWISE_SHARED ptrdiff_t stride() const { return round_up<ptrdiff_t>(planes * plane_size(), 64) + kSpareInputs; }
};

/// The same for ByteInputs. Its sums are those of the even inputs and of the odd ones, as the kernel set wants them.
struct ByteSpan {
  float scale;
  int16_t negated_sums[2];
};

/// Inputs as 8-bit whole numbers, in the order of a word's codes. They lie as [chunks][rows][kChunkBytes], so that a
/// tile's rows follow each other. A chunk's numbers come first, and then room for a ByteSpan for every kPanel of them.
struct ByteInputs {
  static constexpr int kChunk = 256;
  static constexpr int kChunkBytes = kChunk + kChunk / kPanel * sizeof(ByteSpan);

  SHARDWISE_SHARED static int span_at(int input) { return kChunk + input / kPanel * int{sizeof(ByteSpan)}; }
  SHARDWISE_SHARED static int span_of(const Matrix& matrix) {
    const BlockFormat format = blocks_of(matrix.format);
    return min_of(min_of(format.group, 8 * format.bits), 1 << matrix.scales.shift);
  }
};

/// Some outputs of a linear layer, for some rows. With an `order` it leaves partial sums.
struct LinearTask {
  Rows in;
  Linear layer;
  const SumOrder* order = nullptr;
  Range outputs;
  Rows out;                   // All of the layer's columns.
  ptrdiff_t part_stride = 0;  // Elements from one partial sum to the next.
  float* scratch = nullptr;
  bool has_half_gates = false;  // Gate and up rows alternate in half panels, as on a GPU.
  bool expands_codes = false;   // To bfloat16, which the inputs then are too.

  /// If not zero, the inputs are [blocks][rows][kWidenedInputs], with this many elements in a block. The task then
  /// copies each block's weights to float32 once, instead of converting them in every tile.
  ptrdiff_t block_stride = 0;

  /// The blocks are [rows][parts][kSlabInputs] in bfloat16 instead: each input rounded and, for float16 weights, what
  /// that has missed.
  bool has_slab_inputs = false;

  /// The blocks are the chunks of ByteInputs instead, and `block_stride` counts bytes. There is no `order`.
  bool has_byte_inputs = false;

  /// Where an input lies in a row, in blocks or not.
  SHARDWISE_SHARED ptrdiff_t column_of(int input) const {
    return block_stride != 0 ? input / kWidenedInputs * block_stride + input % kWidenedInputs : input;
  }
};

/// Room for one sum at each level of the tree, and one block of widened weights.
inline constexpr size_t kLinearScratch = size_t{4 * kTaskRows + kWidenedInputs} * kTaskOutputs;

/// Some queries of one sequence that read the same key/value head, or all of one token's for several. Queries are
/// counted token by token, and head by head within a token.
struct AttentionTask {
  const Attention* layer = nullptr;
  Range kv_heads;
  Range queries;
  const BatchRow* rows = nullptr;     // The sequence's.
  std::byte* const* pages = nullptr;  // The sequence's, `layer->cache_groups` apart.
  Rows qkv;                           // The sequence's rows.
  Rows out;
  float* scratch = nullptr;

  /// Several tasks may share out the pages. Each then leaves, for each query, its output before the division, and its
  /// largest score and total weight.
  int part = 0;
  int parts = 1;
  float* partial = nullptr;
};

constexpr size_t attention_scratch(int head_stride) {
  return static_cast<size_t>(kAttentionRows) * (2 * head_stride + kPageTokens) + size_t{2} * kPageTokens * head_stride;
}

constexpr size_t attention_part_floats(int head_stride) { return size_t{kAttentionRows} * (head_stride + 2); }

/// One head of a scan, for one sequence's rows.
struct ScanTask {
  const Scan* layer = nullptr;
  int head = 0;
  ScanState state;
  int first_position = 0;
  int settled = 0;  // See Step::settled.
  Rows in;
  Rows out;
  float* scratch = nullptr;
};

inline size_t scan_scratch(const Scan& layer) {
  return size_t{kTaps + 2} * layer.channels() + size_t{1} * (layer.key_stride + 2) * (layer.value_stride + 1) +
         size_t{2} * layer.key_stride;
}

/// One slot's channels of a short convolution, for one sequence's rows.
struct ConvTask {
  const Convolution* convolution = nullptr;
  int slot = 0;
  float* ring = nullptr;
  int ring_rows = kTaps;
  int first_position = 0;
  Rows in;
  Rows out;
  float* scratch = nullptr;
};

/// out[row] += in[row] x panel^T over some inputs, for the rows of a tile. The panel is dense.
struct PanelTask {
  Matrix panel;
  Range inputs;
  const AdapterTile* tile = nullptr;
  Rows in;
  Rows out;
};

struct RowSummary {
  float largest;
  bool finite;
};

struct Kernels {
  const char* name;
  int lanes;  // Floats in a vector.
  void (*linear)(const LinearTask& task);

  /// What `linear` does with the sums in the task's scratch: the bias, the activation and the gate. A lone row may have
  /// any number of outputs.
  void (*write_outputs)(const LinearTask& task, ptrdiff_t offset);
  void (*add_panel)(const PanelTask& task);

  /// Null unless the set has bfloat16 products. `count` is a multiple of kPanel.
  void (*round_to_bfloat16)(const float* values, int count, uint16_t* to);
  bool takes_pairs(DType weights) const { return round_to_bfloat16 != nullptr && weights == DType::BFloat16; }

  /// Writes one run of a row of WholeInputs.
  void (*make_whole)(const float* values, Range run, const Matrix& matrix, int16_t* row);

  /// Null before AVX2. Writes a row of ByteInputs, for codes of up to `byte_code_bits`.
  void (*make_bytes)(const float* values, const Matrix& matrix, std::byte* row, ptrdiff_t chunk_stride);
  int byte_code_bits;
  bool has_tiles;  // AMX, which expands quantised weights to bfloat16.

  /// Null without AMX. Writes one row of slab inputs. `count` is a multiple of kPanel.
  void (*make_slabs)(const float* values, int count, int parts, float* to, ptrdiff_t block_stride);

  /// Rotates one row's queries and key for a key/value head, and stores its key and value in `page`.
  void (*append)(const Attention& layer, int kv_head, float* qkv, const float* angles, std::byte* page, int slot);
  void (*attend)(const AttentionTask& task);
  void (*rotate_head)(RotaryLayout layout, int pairs, const float* angles, float* head);
  void (*store_latent)(const Attention& layer, const float* latent, std::byte* page, int slot);

  /// scores[i] = the KeyChoice's score of group groups.begin + i, for the step's row `row`.
  void (*score_keys)(const Step& step, const KeyChoice& choice, int row, Range groups, float* scores);

  /// The first leaves a head's outputs as the state gives them. The second gates and norms a row of all heads' in
  /// place.
  void (*scan_head)(const ScanTask& task);
  void (*finish_scan)(const Scan& layer, const float* in, float* out);
  void (*convolve_channels)(const ConvTask& task);

  /// Both counts are multiples of kPanel.
  void (*gate)(const Gating& gating, const float* factors, float* values, int count);
  float (*sum_squares)(const float* values, int count);

  /// One row of a ResidualUpdate. `terms` point to first rows, in groups of kLeaves; null ones are zero.
  void (*update_row)(const float* const* terms, int term_count, const ResidualUpdate& update, int row);

  /// Adds one row of a packed matrix, which is not quantised, to `out`.
  void (*add_matrix_row)(const Matrix& matrix, int row, float scale, float* out);

  /// values = cap * tanh(values / cap), for a multiple of kPanel.
  void (*cap)(float* values, int count, float cap);

  RowSummary (*summarize)(const float* values, int count);
  float (*sum_exp)(const float* values, int count, float shift);

  /// Reads `bytes`, a multiple of 4096, as fast as possible. The result only keeps the reads alive.
  float (*read)(const std::byte* data, size_t bytes);

  /// Does `count` multiply-adds in registers, as fast as possible.
  float (*multiply_add)(int count, float factor);
};

/// The kernel sets that this processor can run, slowest first.
std::vector<const Kernels*> supported_kernels();

/// From how many rows on a linear task should widen its weights.
int rows_worth_widening(const Kernels& kernels);

/// The fastest supported set that SHARDWISE_CPU_KERNELS allows.
const Kernels& choose_kernels();

}  // namespace shardwise::cpu
