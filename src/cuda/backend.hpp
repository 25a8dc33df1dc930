#pragma once

#include <compare>
#include <functional>
#include <map>
#include <optional>

#include "backend/backend.hpp"
#include "cuda/gemm/dispatch.hpp"
#include "cuda/step_slots.hpp"
#include "cuda/uploader.hpp"

namespace shardwise::cuda {

class Offloader;
class Watchdog;

struct Gpu {
  int ordinal = 0;
  int architecture = 0;  // Of the code that runs on it, which may be older than the card.
  std::string name;
  std::string id;  // The same in every process, whichever GPUs it sees.
};

/// Launches a step's graph. The transport provides it, since a graph may wait for those of other ranks.
using GraphLauncher = std::function<void(cudaGraphExec_t graph)>;

/// A rank on a GPU. Decode steps that take only our own kernels are replayed from graphs; other steps are launched
/// as they come. The GPU must be current when it is built.
class CudaBackend final : public Backend {
 public:
  CudaBackend(const Gpu& gpu, DType dtype, int threads, bool reproducible,
              const std::vector<std::string>& library_folders);
  ~CudaBackend() override;

  int ordinal() const { return ordinal_; }
  const std::string& gpu_id() const { return gpu_id_; }
  Stream& stream() { return stream_; }
  const StepSlots& slots() const { return slots_; }

  int capturable_rows() const { return gemm_.own_rows(); }

  /// Replays decode steps of up to `rows`, and on a lone rank also an encoder's steps. Until this is called, every
  /// kernel is launched by itself.
  void use_graphs(GraphLauncher launcher, int rows, bool is_alone) {
    is_alone_ = is_alone;
    launch_graph_ = std::move(launcher);
    graph_rows_ = rows;
  }

  /// The all-reduce of a lone rank.
  void update_alone(Partials mine, const ResidualUpdate& update);

  void limit_graphs(int rows, int count) {
    graph_rows_ = std::min(graph_rows_, rows);
    most_graphs_ = std::min(most_graphs_, count);
  }
  void drop_graphs() { graphs_.clear(); }

  /// Waits for a step then end as soon as any rank has failed.
  void be_watched(std::shared_ptr<Watchdog> watchdog);

  const BackendTraits& traits() const override { return traits_; }
  CostRates cost_rates(DType dtype) const override;
  void activate() override;

  Buffer allocate(size_t bytes, Use use) override;
  Buffer allocate_on_host(size_t bytes) override;
  void upload(std::span<const std::byte> bytes, std::byte* to) override;
  void copy_pages(std::span<const PageCopy> copies, std::span<std::byte* const> addresses, size_t bytes) override;
  void clear(std::byte* data, size_t bytes) override { stream_.clear(data, bytes); }
  void download(const std::byte* from, std::span<std::byte> to) override;
  void download_bulk(const std::byte* from, std::span<std::byte> to) override;
  std::optional<int> gpu() const override { return ordinal_; }
  void copy_strided(const StridedCopy& copy) override { cuda::copy_strided(stream_, copy); }
  void pack(RowReader read, const Matrix& to) override;
  void pack_patches(PatchReader read, const Matrix& to) override;
  void unpack(const Matrix& from, int first, StoredRows out) override;
  void fill_host_rows(RowReader read, const Matrix& to) override;
  void finish_loading() override;
  void offload_to(std::unique_ptr<Backend> cpu) override;
  void plan_offloading(const std::vector<OffloadedProduct>& products) override;
  void reserve(const StepSize& size, const ScratchShape& shape) override;

  void start_step(const Batch& batch, std::span<std::byte* const> page_addresses,
                  FunctionRef<void(const Step&)> forward) override;
  void resume_step(std::span<const uint32_t> masks, FunctionRef<void(const Step&)> rest) override;
  StepResult finish_step() override;
  void accept_drafts(const Step& step, const Acceptance& acceptance, Rows states, Rows picked) override;
  Step start_pass(const Step& step, const DraftPass& pass) override;

  void embed(const Step& step, const Tables& tables, Rows addend, Rows out) override;
  void rotary_angles(const Step& step, const Rotary& rotary, Rows out) override;
  void normalize(const ResidualUpdate& update) override { update_alone({.count = 0}, update); }
  void linear(Rows in, const Linear& layer, Rows out) override;
  void linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) override;
  bool add_linear(Rows in, const Linear& layer, const SumOrder& order, Rows sums) override {
    return !layer.weight.is_offloaded && gemm_.add_linear(in, layer, order, sums);
  }
  bool run_on_host(const MlpProducts& job, FunctionRef<void()> meanwhile) override;
  void shrink(const Shrinking& job) override;
  void expand(const Expansion& job) override;
  ExpertTiles route(const Routing& routing, Rows in, Rows sorted) override;
  void combine_experts(const Choices& choices, const ExpertResults& from, Partials to) override;
  bool add_experts(const Choices& choices, const ExpertResults& from, Rows sums) override;
  void sum_head_squares(const HeadRules& rules, Rows qkv, Rows out) override;
  void adjust_heads(const Step& step, const HeadRules& rules, Rows qkv) override;
  std::optional<HeadNorms> fused_norms(const HeadRules& rules, const Attention& layer) const override;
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
  bool gate_streams(const StreamGate& job) override;
  void add(Rows terms, Rows sums) override;
  void select_outputs(const Step& step, Rows in, Rows out) override;
  void sample(const Step& step, Rows logits) override;
  void shortlist(const Step& step, Rows logits, int first_token, Rows lists, Rows whole) override;
  void sample_gathered(const Step& step, Rows lists, Rows whole) override;

 private:
  struct GraphKey {
    StepShape step;
    std::vector<DraftPass> passes;

    auto operator<=>(const GraphKey&) const = default;
  };
  struct CapturedGraph {
    Graph graph;
    uint64_t last_step = 0;
  };

  Uploader& uploader();
  void apply_deferred_norm();
  bool can_capture(const Step& step, const Batch& batch) const;

  /// What is left of a shape once all steps that one graph can serve are alike.
  StepShape generalized(StepShape shape) const;

  /// Returns false if the step is better launched kernel by kernel.
  bool replay(Step step, const Drafting& drafting, FunctionRef<void(const Step&)> forward);

  int ordinal_;
  std::string gpu_id_;
  int threads_;
  BackendTraits traits_;
  Stream stream_;
  GemmDispatch gemm_;
  std::optional<ResidualUpdate> deferred_norm_;  // For the next product.
  StepSlots slots_;
  std::optional<Uploader> uploader_;
  std::unique_ptr<Offloader> offloader_;
  Buffer landing_;  // Pinned, for small downloads.
  Buffer gated_product_;
  Buffer expanded_;
  Buffer fp8_inputs_;
  Buffer chunk_results_;
  Buffer chunk_arrivals_;
  Buffer scan_chunks_;
  Buffer key_scores_;
  size_t score_floats_ = 0;
  Buffer sparse_results_;
  Buffer stream_sums_;
  std::shared_ptr<Watchdog> watchdog_;
  GraphLauncher launch_graph_;
  int graph_rows_ = 0;
  int most_graphs_ = 128;  // Each holds memory on the GPU.
  bool is_alone_ = false;
  GraphKey last_key_{};
  std::map<GraphKey, CapturedGraph> graphs_;
};

}  // namespace shardwise::cuda
