#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/backend.hpp"
#include "core/thread_pool.hpp"
#include "cpu/kernels.hpp"
#include "cpu/placement.hpp"

namespace shardwise::cpu {

/// Threads differ in speed, so each should have several tasks. Two can do with fewer.
constexpr int tasks_wanted(int threads) { return (threads > 2 ? 4 : 2) * threads; }

/// How many tasks of attention may be parts.
constexpr int most_attention_parts(int threads) { return threads > 2 ? tasks_wanted(threads) : threads; }

/// A rank on the CPU. It cuts each operation into tasks for its threads, and has finished when it returns.
class CpuBackend : public Backend {
 public:
  /// One that multiplies a GPU's offloaded matrices takes its `gate_group`, which is half a panel.
  explicit CpuBackend(int threads, std::optional<Site> site = {}, bool reproducible = false, int gate_group = kPanel);

  /// For planning: the traits, less the description, and what reserve() takes.
  static BackendTraits usual_traits();
  static size_t bytes_for(const StepSize& size, const ScratchShape& shape, int threads);

  const BackendTraits& traits() const override { return traits_; }
  CostRates cost_rates(DType dtype) const override;
  void activate() override;

  Buffer allocate(size_t bytes, Use use) override;
  void upload(std::span<const std::byte> bytes, std::byte* to) override;
  void copy_pages(std::span<const PageCopy> copies, std::span<std::byte* const> addresses, size_t bytes) override;
  void clear(std::byte* data, size_t bytes) override;
  void download(const std::byte* from, std::span<std::byte> to) override { upload({from, to.size()}, to.data()); }
  void pack(RowReader read, const Matrix& to) override;
  void pack_patches(PatchReader read, const Matrix& to) override;
  void fill_rows(RowReader read, const Matrix& to) override;
  void unpack(const Matrix& from, int first, StoredRows out) override;
  void finish_loading() override { bands_ = {}; }
  void reserve(const StepSize& size, const ScratchShape& shape) override;

  void start_step(const Batch& batch, std::span<std::byte* const> page_addresses,
                  FunctionRef<void(const Step&)> forward) override;
  void resume_step(std::span<const uint32_t> masks, FunctionRef<void(const Step&)> rest) override;
  StepResult finish_step() override;
  void accept_drafts(const Step& step, const Acceptance& acceptance, Rows states, Rows picked) override;
  Step start_pass(const Step& step, const DraftPass& pass) override;

  void embed(const Step& step, const Tables& tables, Rows addend, Rows out) override;
  void rotary_angles(const Step& step, const Rotary& rotary, Rows out) override;
  void normalize(const ResidualUpdate& update) override { sum_and_normalize({}, update); }
  void linear(Rows in, const Linear& layer, Rows out) override;
  void linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) override;
  void shrink(const Shrinking& job) override;
  void expand(const Expansion& job) override;
  ExpertTiles route(const Routing& routing, Rows in, Rows sorted) override;
  void combine_experts(const Choices& choices, const ExpertResults& from, Partials to) override;
  void sum_head_squares(const HeadRules& rules, Rows qkv, Rows out) override;
  void adjust_heads(const Step& step, const HeadRules& rules, Rows qkv) override;
  void append_latents(const Step& step, const LatentEntry& entry, Rows projected) override;
  void multiply_heads(Rows in, const HeadLinear& layer, Rows out) override;
  void gate(const Gating& gating, Rows factors, Rows values) override;
  void scan(const Step& step, const Scan& layer, Rows in, Rows out) override;
  void short_conv(const Step& step, const ShortConv& layer, Rows in, Rows out) override;
  void cap_logits(Rows logits, float scale, float cap) override;
  void attention(const Step& step, const Attention& layer, Rows qkv, Rows out) override;
  void append_keys(const Step& step, const Attention& layer, Rows qkv) override;
  void turn_heads(const HeadTurn& turn, Rows heads) override;
  void pool_keys(const Step& step, const KeyPool& pool, Rows in) override;
  void choose_keys(const Step& step, const KeyChoice& choice) override;
  void sparse_attention(const Step& step, const Attention& layer, const SparseKeys& keys, Rows qkv, Rows out) override;
  void write_streams(const StreamWrite& job) override;
  void collapse_streams(const StreamCollapse& job) override;
  void sum_gated_streams(Rows gates, Rows normed, Rows out) override;
  void embed_ngrams(const Step& step, const NgramTable& table, Rows out) override;
  void inject_ngrams(const Step& step, const NgramInjection& job) override;
  void add(Rows terms, Rows sums) override;
  void select_outputs(const Step& step, Rows in, Rows out) override;
  void sample(const Step& step, Rows logits) override;
  void shortlist(const Step& step, Rows logits, int first_token, Rows lists, Rows whole) override;
  void sample_gathered(const Step& step, Rows lists, Rows whole) override;

  /// Applies `update` with the sum of `terms`, as Kernels::update_row does for one row.
  void sum_and_normalize(std::span<const float* const> terms, const ResidualUpdate& update);

 private:
  struct TaskShape {
    int outputs;
    int row_blocks;
  };

  float* scratch(int member) const { return scratch_.data<float>() + member * scratch_floats_; }
  bool packs_words(DType dtype) const { return dtype == DType::Float32 || kernels_.takes_pairs(dtype); }
  void norm_spanning_heads(const HeadRules& rules, Rows qkv, int row) const;
  void norm_each_head(const HeadRules& rules, Rows qkv, int row) const;

  /// Lists the tasks for these rows of a sequence, which see all their keys. The next runs them.
  void add_attention_tasks(const Step& step, const Attention& layer, Range rows, Rows qkv, Rows out);
  void run_attention_tasks();

  /// Among how many tasks each of those listed should share its keys out.
  int attention_parts() const;

  Rows round_inputs(Rows in);
  Rows block_inputs(Rows in);
  Rows make_slab_inputs(Rows in, int parts);
  Rows make_whole_inputs(const LinearTask& task);
  Rows make_byte_inputs(const LinearTask& task);
  bool may_narrow_inputs(const Linear& layer) const;
  bool takes_bytes(const LinearTask& whole, bool has_many_rows) const;
  bool takes_slabs(const LinearTask& whole, int row_blocks) const;

  /// Gives `whole` its inputs in the form that its kernel takes. If they are also in blocks, it returns those.
  Rows stage_inputs(LinearTask& whole, int row_blocks);
  TaskShape task_shape(const LinearTask& whole, int row_blocks) const;
  void run_linear(LinearTask whole);
  Sampled sample_row(const Step& step, const Output& output, Rows row, int member);

  const Kernels& kernels_;
  bool reproducible_;
  ThreadPool pool_;
  std::optional<Site> site_;  // Until the threads have entered it.
  BackendTraits traits_;
  std::vector<std::vector<std::byte>> bands_;  // Each thread's rows on their way to being packed.
  Buffer scratch_;
  size_t scratch_floats_ = 0;  // For each thread.
  Buffer copied_logits_;
  Buffer staged_inputs_;
  Buffer attention_parts_;
  Buffer key_scores_;
  size_t score_floats_ = 0;
  Buffer gathered_keys_;
  size_t gathered_bytes_ = 0;  // For each thread.
  std::vector<int> sparse_rows_;

  Step step_;  // The present one.
  std::vector<BatchRow> rows_;
  const Drafting* drafting_ = nullptr;  // That of the present step.
  std::vector<BatchRow> draft_rows_;
  std::vector<AdapterTile> adapter_tiles_;
  std::vector<std::byte*> pages_;
  std::vector<AttentionTask> attention_tasks_;
  std::vector<SequenceSlot> slots_;
  std::vector<Sampled> sampled_;
  std::vector<TopLogit> top_logits_;
  std::vector<float> raw_logits_;
};

}  // namespace shardwise::cpu
