#include "cuda/backend.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "backend/cost_rates.hpp"
#include "core/errors.hpp"
#include "cuda/adapters/launchers.hpp"
#include "cuda/attention/launchers.hpp"
#include "cuda/comm/watchdog.hpp"
#include "cuda/gemm/tile_packing.hpp"
#include "cuda/moe/launchers.hpp"
#include "cuda/offload/offloader.hpp"
#include "cuda/recurrent/launchers.hpp"
#include "cuda/sparse/launchers.hpp"
#include "cuda/streams/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kShortContext = 256;
constexpr int kAlwaysCapturedRows = 16;
constexpr int kManyRows = 128;
constexpr size_t kLandingBytes = 512 << 10;

}  // namespace

CudaBackend::CudaBackend(const Gpu& gpu, DType dtype, int threads, bool reproducible,
                         const std::vector<std::string>& library_folders)
    : ordinal_(gpu.ordinal),
      gpu_id_(gpu.id),
      threads_(threads),
      traits_(usual_traits(dtype)),
      stream_(gpu.architecture),
      gemm_(stream_, dtype, reproducible, library_folders, ledger_),
      slots_(ledger_),
      landing_(pinned_memory(kLandingBytes)) {
  traits_.arithmetic = str_cat("sm_", gpu.architecture, " kernels on sm_", stream_.card());
  traits_.tuning =
      str_cat(traits_.arithmetic, ", ", gpu.name, ", ", stream_.multiprocessors(), ", ", gemm_.library_version());
  traits_.uses_host_memory = has_unified_memory();
  traits_.description = str_cat(gpu.name, " (cuda:", gpu.ordinal, "), sm_", gpu.architecture, " kernels");
}

CudaBackend::~CudaBackend() {
  if (watchdog_) watchdog_->stop();
}

void CudaBackend::be_watched(std::shared_ptr<Watchdog> watchdog) {
  watchdog_ = std::move(watchdog);
  if (watchdog_->watches_threads()) stream_.set_waiter([this] { watchdog_->wait_for(stream_); });
}

// Those of an H100. Other cards with tensor cores do about as much arithmetic for a byte, or half.
CostRates CudaBackend::cost_rates(DType dtype) const {
  const bool is_fast = has_tensor_cores(stream_, dtype);
  const CostRates rates{.weight_row = is_fast ? 0.0105F : 0.2F,
                        .quantized_row = is_fast ? 0.0125F : 0.2F,
                        .second_row = gemm_.reproducible() ? 0 : 0.3F,
                        .cache_row = is_fast ? 0.15F : 0.5F,
                        .block = 15e6F,
                        .checking = 4e6F,
                        .host_wait = 250e6F};
  return offloader_ ? offloader_->cost_rates(rates, dtype) : rates;
}

void CudaBackend::activate() { check(cudaSetDevice(ordinal_), "select the GPU"); }

Buffer CudaBackend::allocate(size_t bytes, Use use) { return device_memory(bytes, use, ledger_); }

Buffer CudaBackend::allocate_on_host(size_t bytes) {
  return offloader_ ? offloader_->allocate(bytes) : pinned_memory(bytes, Use::HostWeights, ledger_);
}

void CudaBackend::upload(std::span<const std::byte> bytes, std::byte* to) {
  check(cudaMemcpyAsync(to, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream_.handle()), "copy to the GPU");
  stream_.fence();
}

void CudaBackend::copy_pages(std::span<const PageCopy> copies, std::span<std::byte* const> addresses, size_t bytes) {
  cuda::copy_pages(stream_, copies, addresses, bytes);
}

void CudaBackend::download(const std::byte* from, std::span<std::byte> to) {
  // A copy to pageable memory blocks. Waiting beforehand keeps that short, while other ranks still have to launch.
  const bool lands = to.size() <= kLandingBytes;
  if (!lands) stream_.synchronize();
  check(cudaMemcpyAsync(lands ? landing_.data() : to.data(), from, to.size(), cudaMemcpyDefault, stream_.handle()),
        "copy from the GPU");
  stream_.synchronize();
  stream_.fence();
  if (lands) std::copy_n(landing_.data(), to.size(), to.data());
}

void CudaBackend::unpack(const Matrix& from, int first, StoredRows out) {
  if (from.is_offloaded) return offloader_->idle_cpu().unpack(from, first, out);
  const size_t row_bytes = from.row_bytes();
  if (!from.is_quantized()) return download(from.data + first * row_bytes, {out.data, out.count * row_bytes});
  const int skipped = first % kTileBlocks;
  std::vector<std::byte> tiles(round_up(skipped + out.count, kTileBlocks) * row_bytes);
  download(from.data + (first - skipped) * row_bytes, tiles);
  unpack_tiles(tiles.data(), skipped, out);
}

Uploader& CudaBackend::uploader() {
  return uploader_ ? *uploader_ : uploader_.emplace(ordinal_, stream_.handle(), threads_);
}

void CudaBackend::download_bulk(const std::byte* from, std::span<std::byte> to) { uploader().download(from, to); }

void CudaBackend::pack(RowReader read, const Matrix& to) {
  to.is_offloaded ? offloader_->idle_cpu().pack(read, to) : uploader().upload(read, to);
}

void CudaBackend::pack_patches(PatchReader read, const Matrix& to) {
  to.is_offloaded ? offloader_->idle_cpu().pack_patches(read, to) : uploader().upload_patches(read, to);
}

void CudaBackend::fill_host_rows(RowReader read, const Matrix& to) {
  stream_.synchronize();
  if (offloader_) return offloader_->idle_cpu().fill_rows(read, to);
  uploader().fill_host_rows(read, to);
}

void CudaBackend::finish_loading() {
  stream_.synchronize();
  stream_.fence();
  uploader_.reset();
  if (!offloader_) return;
  offloader_->idle_cpu().finish_loading();
  offloader_->pin();
}

void CudaBackend::offload_to(std::unique_ptr<Backend> cpu) {
  offloader_ = std::make_unique<Offloader>(stream_, gemm_, ledger_, std::move(cpu));
}

void CudaBackend::plan_offloading(const std::vector<OffloadedProduct>& products) {
  const std::string found = offloader_->plan(products);
  if (!found.empty()) traits_.description += "; " + found;
}

void CudaBackend::reserve(const StepSize& size, const ScratchShape& shape) {
  graphs_.clear();  // They point into the old workspace.
  gated_product_ = {};
  expanded_ = {};
  fp8_inputs_ = {};
  chunk_results_ = {};
  scan_chunks_ = {};
  key_scores_ = {};
  slots_.reserve(stream_, size, shape.vocabulary);
  if (offloader_) offloader_->reserve(size, shape);
  const ScratchBytes bytes(size, shape, traits_.activations, has_tensor_cores(stream_, traits_.activations));
  gated_product_ = allocate(bytes.gated_product, Use::Workspace);
  expanded_ = allocate(gemm_.may_expand() ? bytes.expanded : 0, Use::Workspace);
  fp8_inputs_ = allocate(gemm_.may_round_inputs() ? bytes.fp8_inputs : 0, Use::Workspace);
  gemm_.use_scratch({gated_product_.data(), expanded_.data(), bytes.expanded, fp8_inputs_.data(),
                     shape.widest_fp8_input, shape.quantized_values > 0});
  chunk_results_ = allocate(bytes.chunk_results, Use::Workspace);
  chunk_arrivals_ = allocate(bytes.chunk_arrivals, Use::Workspace);
  scan_chunks_ = allocate(gemm_.reproducible() ? 0 : bytes.scan_chunks, Use::Workspace);
  key_scores_ = allocate(bytes.key_scores, Use::Workspace);
  score_floats_ = bytes.key_scores / sizeof(float);
  sparse_results_ = allocate(bytes.sparse_results, Use::Workspace);
  stream_sums_ = allocate(bytes.stream_sums, Use::Workspace);
  if (bytes.chunk_arrivals > 0) stream_.clear(chunk_arrivals_.data(), bytes.chunk_arrivals);
}

void CudaBackend::start_step(const Batch& batch, std::span<std::byte* const> page_addresses,
                             FunctionRef<void(const Step&)> forward) {
  if (offloader_) offloader_->begin_step();
  const Step step = slots_.begin(stream_, batch, page_addresses);
  if (!can_capture(step, batch) || !replay(step, batch.drafting, forward)) forward(step);
  slots_.end(stream_);
}

// The forward pass is still running, so these few launches need no graph. Nor could one be launched twice.
void CudaBackend::resume_step(std::span<const uint32_t> masks, FunctionRef<void(const Step&)> rest) {
  rest(slots_.resume(stream_, masks));
  slots_.end(stream_);
}

// An event of a GPU that has failed may never complete, and so neither may the streams that wait for it.
// CUDA's own wait keeps a core busy, which offloaded products need.
StepResult CudaBackend::finish_step() {
  constexpr std::chrono::microseconds kNap{200};
  const bool is_watched = watchdog_ && watchdog_->watches_threads();
  while ((is_watched || offloader_) && !slots_.is_done()) {
    if (is_watched) watchdog_->check();
    offloader_ ? std::this_thread::sleep_for(kNap) : std::this_thread::yield();
  }
  if (offloader_) offloader_->end_step();
  return slots_.wait();
}

bool CudaBackend::can_capture(const Step& step, const Batch& batch) const {
  const auto decodes = [&](const StepShape& shape) {
    return shape.decode_rows == shape.row_count && shape.row_count <= graph_rows_;
  };
  if (batch.involves_host() || !std::ranges::all_of(batch.drafting.passes, decodes, &DraftPass::shape)) return false;
  if (batch.hidden_states == HiddenStates::None) return decodes(step);
  return is_alone_ && step.output_count == 0 && step.row_count <= graph_rows_;
}

// Attention's surplus blocks leave at once, so one graph serves every context up to a power of two.
StepShape CudaBackend::generalized(StepShape shape) const {
  for (int* context : {&shape.mean_decode_context, &shape.max_decode_context, &shape.max_context})
    *context = static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(*context, kShortContext))));
  if (!is_alone_) return shape;
  shape.whole_rows = 0;
  shape.lists_top_k = false;
  return shape;
}

bool CudaBackend::replay(Step step, const Drafting& drafting, FunctionRef<void(const Step&)> forward) {
  GraphKey key{generalized(step), drafting.passes};
  for (DraftPass& pass : key.passes) pass.shape = generalized(pass.shape);
  step.mean_decode_context = key.step.mean_decode_context;
  step.max_decode_context = key.step.max_decode_context;
  step.max_context = key.step.max_context;
  // A large batch passes through many sizes as it drains, and most are not worth a graph.
  const bool recurs = std::exchange(last_key_, key) == key;
  const bool is_usual =
      step.row_count <= kAlwaysCapturedRows && (step.max_query_len == 1 || step.decode_sequences == 1);
  if (!is_usual && !recurs && !graphs_.contains(key)) return false;

  CapturedGraph& captured = graphs_[key];
  captured.last_step = slots_.number();
  if (!captured.graph) captured.graph = stream_.capture([&] { forward(step); });
  launch_graph_(captured.graph.get());
  if (std::ssize(graphs_) > most_graphs_) {
    graphs_.erase(std::ranges::min_element(graphs_, {}, [](const auto& entry) { return entry.second.last_step; }));
  }
  return true;
}

void CudaBackend::accept_drafts(const Step& step, const Acceptance& acceptance, Rows states, Rows picked) {
  if (acceptance.sequences > 0)
    cuda::accept_drafts(stream_, step, acceptance, slots_.drafting().checked, states, picked);
}

Step CudaBackend::start_pass(const Step& step, const DraftPass& pass) {
  const StepSlots::DraftingView& drafting = slots_.drafting();
  place_rows(stream_, step, drafting.rows + pass.first_row, drafting.placed + pass.first_row, pass.shape.row_count);
  Step own = pass.within(step, drafting.placed, drafting.sequences, drafting.outputs);
  if (stream_.is_capturing()) {
    own.mean_decode_context = own.max_decode_context = generalized(pass.shape).max_decode_context;
    own.max_context = generalized(pass.shape).max_context;
  }
  return own;
}

void CudaBackend::add(Rows terms, Rows sums) { cuda::add(stream_, terms, sums); }

void CudaBackend::append_keys(const Step& step, const Attention& layer, Rows qkv) {
  append_to_cache(stream_, {step, layer, qkv}, 0);
}

void CudaBackend::embed(const Step& step, const Tables& tables, Rows addend, Rows out) {
  cuda::embed(stream_, step, tables, addend, out);
}

void CudaBackend::rotary_angles(const Step& step, const Rotary& rotary, Rows out) {
  cuda::rotary_angles(stream_, step, rotary, out);
}

void CudaBackend::update_alone(Partials mine, const ResidualUpdate& update) {
  const bool is_usual = !gemm_.reproducible() && is_usual_update(update);
  if (is_usual && update.feeds_linear && mine.count == 0 && update.residual.count == 1) {
    deferred_norm_ = update;
    return;
  }
  if (!is_usual || update.residual.count < kManyRows) return update_residual(stream_, mine, update);
  update_many_rows(stream_, mine, update, gemm_.offer_fp8(update.normed));
}

void CudaBackend::apply_deferred_norm() {
  if (const auto update = std::exchange(deferred_norm_, {})) update_residual(stream_, {.count = 0}, *update);
}

void CudaBackend::linear(Rows in, const Linear& layer, Rows out) {
  if (deferred_norm_ && !layer.weight.is_offloaded && gemm_.norm_and_linear(*deferred_norm_, layer, out))
    return deferred_norm_.reset();
  apply_deferred_norm();
  layer.weight.is_offloaded ? offloader_->multiply(in, layer, nullptr, {out}) : gemm_.linear(in, layer, out);
}

bool CudaBackend::run_on_host(const MlpProducts& job, FunctionRef<void()> meanwhile) {
  if (!offloader_->suits_cpu(job.up, job.in.count) || !offloader_->suits_cpu(job.down, job.in.count)) return false;
  apply_deferred_norm();
  offloader_->run_on_host(job, meanwhile);
  return true;
}

void CudaBackend::linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) {
  if (layer.weight.is_offloaded) return offloader_->multiply(in, layer, &order, out);
  gemm_.linear_partials(in, layer, order, out);
}

void CudaBackend::shrink(const Shrinking& job) { shrink_adapters(stream_, job); }

void CudaBackend::expand(const Expansion& job) { expand_adapters(stream_, job); }

ExpertTiles CudaBackend::route(const Routing& routing, Rows in, Rows sorted) {
  return cuda::route(stream_, routing, in, sorted, gemm_.most_expert_rows());
}

void CudaBackend::combine_experts(const Choices& choices, const ExpertResults& from, Partials to) {
  cuda::combine_experts(stream_, choices, from, to, false);
}

bool CudaBackend::add_experts(const Choices& choices, const ExpertResults& from, Rows sums) {
  if (gemm_.reproducible()) return false;
  cuda::combine_experts(stream_, choices, from, {sums}, true);
  return true;
}

void CudaBackend::sum_head_squares(const HeadRules& rules, Rows qkv, Rows out) {
  cuda::sum_head_squares(stream_, rules, qkv, out);
}

void CudaBackend::adjust_heads(const Step& step, const HeadRules& rules, Rows qkv) {
  cuda::adjust_heads(stream_, step, rules, qkv);
}

// The kernels add a head's squares in orders of their own.
std::optional<HeadNorms> CudaBackend::fused_norms(const HeadRules& rules, const Attention& layer) const {
  if (gemm_.reproducible() || !can_fuse_norms(rules, layer)) return {};
  return HeadNorms{rules.query_norm.weight, rules.key_norm.weight, rules.query_norm.epsilon, rules.query_norm.offset};
}

void CudaBackend::append_latents(const Step& step, const LatentEntry& entry, Rows projected) {
  cuda::append_latents(stream_, step, entry, projected);
}

void CudaBackend::multiply_heads(Rows in, const HeadLinear& layer, Rows out) {
  cuda::multiply_heads(stream_, in, layer, out);
}

void CudaBackend::gate(const Gating& gating, Rows factors, Rows values) {
  cuda::gate(stream_, gating, factors, values);
}

// Chunks round otherwise than steps, so reproducible prefill steps too.
void CudaBackend::scan(const Step& step, const Scan& layer, Rows in, Rows out) {
  const ScanArguments arguments{step, layer, in, out};
  const bool takes_chunks = has_tensor_cores(stream_, in.dtype) && !gemm_.reproducible() && !layer.decays_by_channel;
  const int stepped = takes_chunks ? step.decode_sequences : step.sequence_count;
  if (stepped > 0) scan_by_steps(stream_, arguments, stepped);
  if (stepped < step.sequence_count) scan_by_chunks(stream_, arguments, scan_chunks_.data());
  if (!layer.is_delta() || stepped < step.sequence_count)
    finish_scan(stream_, arguments, layer.is_delta() ? step.decode_rows : 0);
}

void CudaBackend::short_conv(const Step& step, const ShortConv& layer, Rows in, Rows out) {
  cuda::short_conv(stream_, step, layer, in, out);
}

void CudaBackend::cap_logits(Rows logits, float scale, float cap) { cuda::cap_logits(stream_, logits, scale, cap); }

void CudaBackend::attention(const Step& step, const Attention& layer, Rows qkv, Rows out) {
  const AttentionArguments arguments{step, layer, qkv, out};
  const bool as_decoded = gemm_.reproducible() && layer.causal;
  if (!has_tensor_cores(stream_, layer.cache_type)) {
    append_to_cache(stream_, arguments, 0);
    return plain_attention(stream_, arguments, as_decoded);
  }
  if (is_wide(layer)) {
    append_to_cache(stream_, arguments, 0);
    return wide_attention(stream_, arguments, chunk_results_.data<float>(), as_decoded);
  }
  const bool has_drafts = step.max_decode_run > 1;
  if (has_drafts) append_to_cache(stream_, arguments, 0);
  const ChunkScratch scratch{chunk_results_.data<float>(), chunk_arrivals_.data<int>()};
  if (step.decode_rows > 0 && (gemm_.reproducible() || !streaming_attention(stream_, arguments, scratch)))
    decode_attention(stream_, arguments, scratch);
  if (step.decode_rows < step.row_count) {
    if (!has_drafts) append_to_cache(stream_, arguments, step.decode_rows);
    if (stream_.has_warpgroups() && !as_decoded) return wgmma_attention(stream_, arguments, scratch.arrivals);
    prefill_attention(stream_, arguments, as_decoded);
  }
}

void CudaBackend::turn_heads(const HeadTurn& turn, Rows heads) { cuda::turn_heads(stream_, turn, heads); }

void CudaBackend::pool_keys(const Step& step, const KeyPool& pool, Rows in) {
  cuda::pool_keys(stream_, step, pool, in);
}

void CudaBackend::choose_keys(const Step& step, const KeyChoice& choice) {
  cuda::choose_keys(stream_, step, choice, {key_scores_.data<float>(), score_floats_});
}

// The dense kernels round otherwise, and whether they may run depends on the batch.
void CudaBackend::sparse_attention(const Step& step, const Attention& layer, const SparseKeys& keys, Rows qkv,
                                   Rows out) {
  if (keys.are_all(step.max_context) && !gemm_.reproducible()) return attention(step, layer, qkv, out);
  const AttentionArguments arguments{step, layer, qkv, out};
  append_to_cache(stream_, arguments, 0);
  cuda::sparse_attention(stream_, arguments, keys, gemm_.reproducible() ? nullptr : sparse_results_.data<float>());
}

void CudaBackend::write_streams(const StreamWrite& job) { cuda::write_streams(stream_, job, traits_.activations); }

void CudaBackend::collapse_streams(const StreamCollapse& job) { cuda::collapse_streams(stream_, job); }

void CudaBackend::sum_gated_streams(Rows gates, Rows normed, Rows out) {
  cuda::sum_gated_streams(stream_, gates, normed, out);
}

bool CudaBackend::gate_streams(const StreamGate& job) {
  if (job.down.weight.is_offloaded || job.write.weight.is_offloaded || job.up.weight.is_offloaded) return false;
  return !gemm_.reproducible() && gate_few_rows(stream_, job, stream_sums_.data<float>());
}

void CudaBackend::embed_ngrams(const Step& step, const NgramTable& table, Rows out) {
  cuda::embed_ngrams(stream_, step, table, out);
}

void CudaBackend::inject_ngrams(const Step& step, const NgramInjection& job) {
  cuda::inject_ngrams(stream_, step, job);
}

void CudaBackend::select_outputs(const Step& step, Rows in, Rows out) { cuda::select_outputs(stream_, step, in, out); }

void CudaBackend::sample(const Step& step, Rows logits) { cuda::sample(stream_, step, logits, slots_.header()); }

void CudaBackend::shortlist(const Step& step, Rows logits, int first_token, Rows lists, Rows whole) {
  cuda::shortlist(stream_, step, logits, first_token, lists, whole);
}

void CudaBackend::sample_gathered(const Step& step, Rows lists, Rows whole) {
  if (step.whole_rows > 0) sample_whole_rows(stream_, step, whole, slots_.header());
  choose_from_shortlists(stream_, step, lists, slots_.header());
}

}  // namespace shardwise::cuda
