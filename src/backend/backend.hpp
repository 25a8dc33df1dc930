#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/adapters.hpp"
#include "backend/batch.hpp"
#include "backend/heads.hpp"
#include "backend/ngrams.hpp"
#include "backend/ops.hpp"
#include "backend/recurrent.hpp"
#include "backend/sparse.hpp"
#include "backend/streams.hpp"
#include "backend/strided_copy.hpp"
#include "core/buffer.hpp"
#include "core/errors.hpp"
#include "core/function_ref.hpp"

namespace shardwise {

struct CostRates;

struct BackendTraits {
  std::string arithmetic;   // Back ends with the same one give the same bits, in reproducible mode.
  std::string tuning;       // All that chooses the kernels. Back ends with the same one give the same bits in any mode.
  std::string description;  // The processor and the kernels chosen for it.
  DType activations = DType::Float32;
  int gate_group = 0;          // Rows in each group of a gated matrix.
  int max_batched_tokens = 0;  // For a step. A GPU with memory to spare takes more.
  int steps_in_flight = 1;     // Steps that may be started before the first is finished.
  bool uses_host_memory = false;
  bool pairs_bfloat16 = false;  // The CPU's panels keep two neighbouring inputs of that type together.
};

/// The widths that a back end's own scratch memory depends on.
struct ScratchShape {
  int heads = 0;
  int kv_heads = 0;
  int head_stride = 0;
  int cache_groups = 1;
  int widest_input = 0;  // Of any linear layer.
  int gated_outputs = 0;
  int vocabulary = 0;
  int slots_each = 1;           // Rows of a linear layer for each token.
  int head_inputs = 0;          // Of a HeadLinear, for one of `heads`.
  Scan scan;                    // Its head counts and strides are the largest of any.
  size_t quantized_values = 0;  // No quantised matrix has more.
  int widest_fp8_input = 0;     // Of the layers whose inputs may be rounded to fp8.
  int choice_ratio = 0;         // The fewest tokens of a group that a KeyChoice scores, or 0 without one.
  size_t sparse_bytes = 0;      // Of the pages that the SparseKeys of one row and one key/value head would fill.
  size_t band_bytes = 0;        // Offloaded matrices reach a GPU in bands of so many.
  bool has_latents = false;
  bool gates_streams = false;
};

/// A product whose matrix is offloaded.
struct OffloadedProduct {
  Linear layer;
  int rows_each = 1;  // For a token.
};

/// Writes `out.count` rows of a matrix, from row `first` on. It may be called from several threads at once.
using RowReader = FunctionRef<void(int first, StoredRows out)>;

/// The same for some of each row's blocks, from `block` on.
using PatchReader = FunctionRef<void(int first, int block, StoredRows out)>;

/// One rank's device: its memory, its queue of work and its kernels. Operations may run after they return,
/// but always in order.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual const BackendTraits& traits() const = 0;
  virtual CostRates cost_rates(DType dtype) const = 0;
  MemoryUse memory() const { return ledger_.totals(); }

  /// Makes this the calling thread's device.
  virtual void activate() = 0;

  // Memory. Nothing is allocated inside a step.

  virtual Buffer allocate(size_t bytes, Use use) = 0;

  /// From now on, an allocation fails if all of them together would take more of the device.
  void limit_memory(size_t bytes) { ledger_.limit(bytes); }

  /// Host memory that its kernels can read: for a table of which they need few rows, or an offloaded matrix.
  virtual Buffer allocate_on_host(size_t bytes) { return allocate(bytes, Use::Weights); }

  virtual void upload(std::span<const std::byte> bytes, std::byte* to) = 0;
  virtual void clear(std::byte* data, size_t bytes) = 0;

  /// No page may be both copied and overwritten. `bytes` is a multiple of 16.
  virtual void copy_pages(std::span<const PageCopy> copies, std::span<std::byte* const> addresses, size_t bytes) = 0;

  /// Counts memory that somebody else owns as this rank's.
  Buffer count(std::byte* data, size_t bytes, Use use) {
    ledger_.require_room(bytes);
    return ledger_.track(data, bytes, use, [](std::byte*) {});
  }

  /// Waits for earlier work, and copies to the host.
  virtual void download(const std::byte* from, std::span<std::byte> to) = 0;

  /// The same for megabytes at a time. It may use what finish_loading() frees.
  virtual void download_bulk(const std::byte* from, std::span<std::byte> to) { download(from, to); }

  /// The GPU whose memory copy_strided() can read, if any. Such a back end stores dense matrices row by row.
  virtual std::optional<int> gpu() const { return {}; }
  virtual void copy_strided(const StridedCopy&) { fail(ErrorKind::State, "only a GPU copies from a GPU's memory"); }

  /// Fills a matrix in this back end's layout, reading a band of rows at a time.
  virtual void pack(RowReader read, const Matrix& to) = 0;

  /// The same for a quantised matrix, which it reads as Patches cuts it.
  virtual void pack_patches(PatchReader read, const Matrix& to) = 0;

  /// The same for a dense matrix that is to keep its rows as they are read, as a GPU's do anyway.
  virtual void fill_rows(RowReader read, const Matrix& to) { pack(read, to); }

  /// The same in memory from allocate_on_host().
  virtual void fill_host_rows(RowReader read, const Matrix& to) { fill_rows(read, to); }

  /// Reads a packed matrix's rows, from `first` on, back into dense host rows of its stored type.
  virtual void unpack(const Matrix& from, int first, StoredRows out) = 0;

  /// Frees whatever upload and pack needed, once their work is done.
  virtual void finish_loading() = 0;

  // Offloading, which only a GPU does.

  /// Before any offloaded matrix is packed. `cpu` packs those, and multiplies them by few rows.
  virtual void offload_to(std::unique_ptr<Backend> /*cpu*/) { fail(ErrorKind::State, "only a GPU offloads"); }

  /// Once they are loaded: their products, in the order of a step. It measures how many rows the CPU multiplies before
  /// the weights could reach the GPU.
  virtual void plan_offloading(const std::vector<OffloadedProduct>& /*products*/) {}

  /// Sizes the scratch memory for steps up to `size`, and keeps the slots' contents. No step may be in flight.
  virtual void reserve(const StepSize& size, const ScratchShape& shape) = 0;

  // Steps.

  /// Starts a step, and proposes its rows from the slots. `forward` issues its other operations; a back end may capture
  /// them and replay them for later steps with the same counts. `page_addresses` translates the batch's page numbers.
  virtual void start_step(const Batch& batch, std::span<std::byte* const> page_addresses,
                          FunctionRef<void(const Step&)> forward) = 0;

  /// Gives the newest step its masks, and adds the operations of `rest` to it. Older steps may have been finished
  /// since it started.
  virtual void resume_step(std::span<const uint32_t> masks, FunctionRef<void(const Step&)> rest) = 0;

  /// Waits for the oldest unfinished step. The result is valid until the next step starts.
  virtual StepResult finish_step() = 0;

  // A drafter's part of the present step. See Drafting.

  /// Settles the drafts that the step has checked. Unless they are empty, `picked` gets the row of `states` at which
  /// each drafting sequence stands.
  virtual void accept_drafts(const Step& step, const Acceptance& acceptance, Rows states, Rows picked) = 0;

  /// Fills in a pass's rows from the slots.
  virtual Step start_pass(const Step& step, const DraftPass& pass) = 0;

  // Operations.

  /// out[row] = the row's entries in the tables, if the step has that row, + addend[row], if there is one.
  virtual void embed(const Step& step, const Tables& tables, Rows addend, Rows out) = 0;

  /// out[row] = (cos, sin) of the row's position times each frequency, times the gain.
  virtual void rotary_angles(const Step& step, const Rotary& rotary, Rows out) = 0;

  /// A ResidualUpdate with nothing to add: only the norm.
  virtual void normalize(const ResidualUpdate& update) = 0;

  virtual void linear(Rows in, const Linear& layer, Rows out) = 0;

  /// The product of a matrix whose inputs are split between ranks, left as partial sums.
  virtual void linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) = 0;

  /// sums += the layer's result, in float32, if it has a faster way than through partial sums. If not, it returns
  /// false.
  virtual bool add_linear(Rows /*in*/, const Linear& /*layer*/, const SumOrder& /*order*/, Rows /*sums*/) {
    return false;
  }

  /// Has the CPU do both products of offloaded matrices, and queues `meanwhile` for the GPU, if that is the fastest
  /// way. If not, it does neither and returns false.
  virtual bool run_on_host(const MlpProducts& /*job*/, FunctionRef<void()> /*meanwhile*/) { return false; }

  /// The two thin products of LoRA adapters. See AdaptedProduct.
  virtual void shrink(const Shrinking& job) = 0;
  virtual void expand(const Expansion& job) = 0;

  /// Fills in the routing's choices, and copies each row of `in` to its slots in `sorted`.
  virtual ExpertTiles route(const Routing& routing, Rows in, Rows sorted) = 0;

  /// to[token] = the weighted sum of its terms. It must follow a product with the choices' tiles.
  virtual void combine_experts(const Choices& choices, const ExpertResults& from, Partials to) = 0;

  /// sums[token] += the same, if it has a faster way than through partial sums. If not, it returns false.
  virtual bool add_experts(const Choices& /*choices*/, const ExpertResults& /*from*/, Rows /*sums*/) { return false; }

  /// Writes the rank's share of SpanningNorms::squares. Other columns, and rows beyond those of `qkv`, get zeros.
  virtual void sum_head_squares(const HeadRules& rules, Rows qkv, Rows out) = 0;

  virtual void adjust_heads(const Step& step, const HeadRules& rules, Rows qkv) = 0;

  /// What `attention` needs to follow the rules on its way, in place of adjust_heads, if it can.
  virtual std::optional<HeadNorms> fused_norms(const HeadRules& /*rules*/, const Attention& /*layer*/) const {
    return {};
  }

  virtual void append_latents(const Step& step, const LatentEntry& entry, Rows projected) = 0;
  virtual void multiply_heads(Rows in, const HeadLinear& layer, Rows out) = 0;
  virtual void gate(const Gating& gating, Rows factors, Rows values) = 0;

  /// Each continues its sequences' recurrent state. A scan convolves, scans, gates and norms.
  virtual void scan(const Step& step, const Scan& layer, Rows in, Rows out) = 0;
  virtual void short_conv(const Step& step, const ShortConv& layer, Rows in, Rows out) = 0;

  /// logits *= scale; then, unless the cap is 0, logits = cap * tanh(logits / cap).
  virtual void cap_logits(Rows logits, float scale, float cap) = 0;

  /// Rotates queries and keys, appends keys and values to the cache, and attends. May overwrite `qkv`.
  virtual void attention(const Step& step, const Attention& layer, Rows qkv, Rows out) = 0;

  /// Only rotates and appends. The layer may have no query heads, and then has a `group` of 0.
  virtual void append_keys(const Step& step, const Attention& layer, Rows qkv) = 0;

  /// Norms and rotates each head of the rows, in place.
  virtual void turn_heads(const HeadTurn& turn, Rows heads) = 0;

  virtual void pool_keys(const Step& step, const KeyPool& pool, Rows in) = 0;
  virtual void choose_keys(const Step& step, const KeyChoice& choice) = 0;

  /// As `attention`, to only some keys. The layer has no ALiBi and no cap.
  virtual void sparse_attention(const Step& step, const Attention& layer, const SparseKeys& keys, Rows qkv,
                                Rows out) = 0;

  virtual void write_streams(const StreamWrite& job) = 0;
  virtual void collapse_streams(const StreamCollapse& job) = 0;

  /// out = the sum over the streams of sigmoid(gates) * normed. It may overwrite `normed`.
  virtual void sum_gated_streams(Rows gates, Rows normed, Rows out) = 0;

  /// Does all of it, if it has a faster way than those operations and `linear`. If not, it returns false.
  virtual bool gate_streams(const StreamGate& /*job*/) { return false; }

  /// out[row] = each head's row of the table, in float32. Rows that the step or the rank lacks give zeros.
  virtual void embed_ngrams(const Step& step, const NgramTable& table, Rows out) = 0;
  virtual void inject_ngrams(const Step& step, const NgramInjection& job) = 0;

  /// sums += terms, in float32.
  virtual void add(Rows terms, Rows sums) = 0;

  /// out[i] = in[outputs[i].row]
  virtual void select_outputs(const Step& step, Rows in, Rows out) = 0;

  /// Chooses a token for each output, into the step's result, and advances its slot. May overwrite `logits`.
  virtual void sample(const Step& step, Rows logits) = 0;

  /// One rank's part of sampling from split logits, whose first column is `first_token`'s. The outputs that need their
  /// whole row get the rows of `whole` in turn, which receive the untouched logits. Each of the others gets a Shortlist
  /// in its row of `lists`. May overwrite `logits`.
  virtual void shortlist(const Step& step, Rows logits, int first_token, Rows lists, Rows whole) = 0;

  /// Does what `sample` does, given every rank's `lists`, one rank after another, and all columns of `whole`.
  virtual void sample_gathered(const Step& step, Rows lists, Rows whole) = 0;

 protected:
  MemoryLedger ledger_;
};

}  // namespace shardwise
