#include "cpu/backend.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "backend/cost_rates.hpp"
#include "backend/patches.hpp"
#include "core/errors.hpp"
#include "cpu/experts.hpp"
#include "cpu/memory.hpp"
#include "cpu/sampler.hpp"

namespace shardwise::cpu {
namespace {

/// `Bits` is one element, or a pair that stays together.
template <class Bits>
void pack_panels(StoredRows band, std::byte* panels) {
  const size_t width = size_of(band.dtype) * band.width / sizeof(Bits);
  const auto* from = reinterpret_cast<const Bits*>(band.data);
  auto* to = reinterpret_cast<Bits*>(panels);
  for (int first = 0; first < band.count; first += kPanel, from += kPanel * width) {
    for (size_t k = 0; k < width; ++k) {
      for (int lane = 0; lane < kPanel; ++lane) *to++ = from[lane * width + k];
    }
  }
}

template <class Bits>
void unpack_row(const Matrix& from, int row, std::byte* out) {
  const size_t width = size_of(from.dtype) * from.inputs / sizeof(Bits);
  const Bits* panel = reinterpret_cast<const Bits*>(from.data) + row / kPanel * width * kPanel;
  for (size_t k = 0; k < width; ++k) reinterpret_cast<Bits*>(out)[k] = panel[k * kPanel + row % kPanel];
}

const TileLayout& tile_layout(WeightFormat format) {
  const TileLayout* layout = nullptr;
  with_quantized_format(format, [&]<WeightFormat kFormat>() {
    constexpr TileLayout::Place kByLane = [](BlockFormat, int row, int index) { return index * kPanel + row; };
    static const TileLayout kLayout(kFormat, kByLane, kByLane);
    layout = &kLayout;
  });
  return *layout;
}

/// A table's format has no group scales.
void add_quantized_row(const Matrix& matrix, int row, float scale, float* out) {
  const WeightFormat format = matrix.format;
  const std::byte* tile = matrix.data + row / kPanel * kPanel * matrix.row_bytes();
  for (int first = 0; first < matrix.inputs; first += kBlockInputs, tile += blocks_of(format).tile_bytes()) {
    std::byte block[kMaxBlockBytes];
    float values[kBlockInputs];
    tile_layout(format).unpack(tile, row % kPanel, block_rows(block, format, 1, 1));
    decode_block(block, format, nullptr, values);
    for (int i = 0; i < std::min(kBlockInputs, matrix.inputs - first); ++i) out[first + i] += scale * values[i];
  }
}

/// Room for a linear layer's inputs in whichever form its kernel takes: rounded, whole or in blocks.
size_t staged_input_bytes(const StepSize& size, const ScratchShape& shape) {
  const size_t whole = shape.quantized_values > 0 ? WholeInputs{shape.widest_input, 2}.stride() : 0;
  static_assert(ByteInputs::kChunkBytes <= sizeof(float) * kWidenedInputs);
  const size_t row_bytes =
      std::max(sizeof(uint16_t) * whole, sizeof(float) * round_up(shape.widest_input, kWidenedInputs));
  const size_t head_bytes = shape.head_inputs > 0 ? sizeof(uint16_t) * (shape.head_inputs + kSpareInputs) : 0;
  return std::max((size.rows * shape.slots_each + kSpareRows) * row_bytes,
                  (size.rows * shape.heads + kSpareRows) * head_bytes);
}

size_t scratch_floats(const ScratchShape& shape) {
  return round_up<size_t>(std::max({kLinearScratch, attention_scratch(shape.head_stride), scan_scratch(shape.scan),
                                    static_cast<size_t>(shape.vocabulary)}),
                          kPanel);
}

size_t part_floats(const ScratchShape& shape, int threads) {
  return attention_part_floats(shape.head_stride) * most_attention_parts(threads);
}

size_t copied_floats(const StepSize& size, const ScratchShape& shape) {
  return static_cast<size_t>(size.copies) * shape.vocabulary;
}

int whole_rows_before(const Step& step, int index) {
  const auto needs_row = [](const Output& output) { return output.needs_whole_row(); };
  return static_cast<int>(std::count_if(step.outputs, step.outputs + index, needs_row));
}

}  // namespace

CpuBackend::CpuBackend(int threads, std::optional<Site> site, bool reproducible, int gate_group)
    : kernels_(choose_kernels()),
      reproducible_(reproducible),
      pool_(threads),
      site_(std::move(site)),
      traits_(usual_traits()) {
  traits_.gate_group = gate_group;
  traits_.pairs_bfloat16 = kernels_.takes_pairs(DType::BFloat16);
  traits_.arithmetic = str_cat(kernels_.name, " kernels");
  traits_.tuning = traits_.arithmetic;
  traits_.description = str_cat("CPU, ", kernels_.name, " kernels, ", threads, threads == 1 ? " thread" : " threads");
  if (site_) traits_.description += " on " + site_->describe();
}

// The first call comes from the rank's own thread, before anything is allocated.
void CpuBackend::activate() {
  if (site_) pool_.run([&](int) { site_->enter(); });
  site_.reset();
}

BackendTraits CpuBackend::usual_traits() {
  return {.activations = DType::Float32,
          .gate_group = kPanel,
          .max_batched_tokens = kTaskRows,
          .steps_in_flight = 1,
          .uses_host_memory = true};
}

// Those of two Zen 5 cores. More threads add arithmetic sooner than bandwidth.
CostRates CpuBackend::cost_rates(DType dtype) const {
  constexpr float kSixteenLanes = 0.4F;
  const float row = kSixteenLanes * 16 / static_cast<float>(kernels_.lanes) *
                    std::sqrt(2 / static_cast<float>(std::max(pool_.size(), 2)));
  return {.weight_row = kernels_.takes_pairs(dtype) ? row / 2 : row,
          .quantized_row = 0.6F * row,
          .overlap = 3,
          .cache_row = 0.5F,
          .block = 2e5F};
}

size_t CpuBackend::bytes_for(const StepSize& size, const ScratchShape& shape, int threads) {
  return sizeof(float) * (scratch_floats(shape) * threads + part_floats(shape, threads) + copied_floats(size, shape) +
                          score_floats(size.rows, size.pages / shape.cache_groups, shape.choice_ratio)) +
         shape.sparse_bytes * threads + staged_input_bytes(size, shape);
}

Buffer CpuBackend::allocate(size_t bytes, Use use) { return map_memory(bytes, use, ledger_); }

void CpuBackend::upload(std::span<const std::byte> bytes, std::byte* to) { std::ranges::copy(bytes, to); }

void CpuBackend::copy_pages(std::span<const PageCopy> copies, std::span<std::byte* const> addresses, size_t bytes) {
  pool_.for_each(static_cast<int>(copies.size()), [&](int index, int) {
    std::copy_n(addresses[copies[index].from], bytes, addresses[copies[index].to]);
  });
}

void CpuBackend::clear(std::byte* data, size_t bytes) { std::memset(data, 0, bytes); }

void CpuBackend::pack(RowReader read, const Matrix& to) {
  constexpr size_t kBandBytes = 1 << 20;
  const size_t row_bytes = to.row_bytes();
  const int band_rows = round_up(static_cast<int>(ceil_div(kBandBytes, row_bytes)), kPanel);
  bands_.resize(pool_.size());
  pool_.for_each(ceil_div(to.outputs, band_rows), [&](int task, int member) {
    const int first = task * band_rows;
    const int count = std::min(band_rows, to.outputs - first);
    bands_[member].resize(row_bytes * count);
    const StoredRows band = to.rows_at(bands_[member].data(), count);
    read(first, band);
    if (to.is_quantized()) return tile_layout(to.format).pack(band, to.data + first * row_bytes);
    (packs_words(to.dtype) ? pack_panels<uint32_t> : pack_panels<uint16_t>)(band, to.data + first * row_bytes);
  });
}

void CpuBackend::pack_patches(PatchReader read, const Matrix& to) {
  const Patches patches(to);
  bands_.resize(pool_.size());
  pool_.for_each(patches.count(), [&](int task, int member) {
    const Range rows = patches.rows(task);
    const Range blocks = patches.blocks(task);
    bands_[member].resize(size_of(to.stored()) * blocks.size() * rows.size());
    const StoredRows patch = block_rows(bands_[member].data(), to.format, rows.size(), blocks.size());
    read(rows.begin, blocks.begin, patch);
    tile_layout(to.format).pack(patch, patches.place(task), patches.pitch());
  });
}

void CpuBackend::fill_rows(RowReader read, const Matrix& to) {
  constexpr size_t kBandBytes = 256 << 10;
  const auto band_rows = static_cast<int>(ceil_div(kBandBytes, to.row_bytes()));
  pool_.for_each(ceil_div(to.outputs, band_rows), [&](int task, int) {
    const int first = task * band_rows;
    read(first, to.rows_at(to.data + first * to.row_bytes(), std::min(band_rows, to.outputs - first)));
  });
}

void CpuBackend::unpack(const Matrix& from, int first, StoredRows out) {
  if (from.is_quantized()) return tile_layout(from.format).unpack(from.data, first, out);
  pool_.for_each(ceil_div(out.count, kPanel), [&](int task, int) {
    for (int row = task * kPanel; row < std::min((task + 1) * kPanel, out.count); ++row) {
      (packs_words(from.dtype) ? unpack_row<uint32_t> : unpack_row<uint16_t>)(from, first + row, out.at(row, 0));
    }
  });
}

void CpuBackend::reserve(const StepSize& size, const ScratchShape& shape) {
  scratch_ = {};
  copied_logits_ = {};
  staged_inputs_ = {};
  attention_parts_ = {};
  key_scores_ = {};
  gathered_keys_ = {};
  score_floats_ = score_floats(size.rows, size.pages / shape.cache_groups, shape.choice_ratio);
  gathered_bytes_ = shape.sparse_bytes;
  key_scores_ = allocate(sizeof(float) * score_floats_, Use::Workspace);
  gathered_keys_ = allocate(gathered_bytes_ * pool_.size(), Use::Workspace);
  scratch_floats_ = scratch_floats(shape);
  scratch_ = allocate(sizeof(float) * scratch_floats_ * pool_.size(), Use::Workspace);
  attention_parts_ = allocate(sizeof(float) * part_floats(shape, pool_.size()), Use::Workspace);
  copied_logits_ = allocate(sizeof(float) * copied_floats(size, shape), Use::Workspace);
  staged_inputs_ = allocate(staged_input_bytes(size, shape), Use::Workspace);
  rows_.reserve(size.rows);
  pages_.reserve(size.pages);
  draft_rows_.resize(size.draft_rows);
  sampled_.reserve(std::max(size.outputs, size.slots));
  top_logits_.reserve(size.top_logits);
  raw_logits_.resize(size.rule_words);
  slots_.resize(std::max<size_t>(slots_.size(), std::max(size.outputs, size.slots)));
  attention_tasks_.reserve(static_cast<size_t>(size.rows) * (shape.kv_heads + shape.heads / kAttentionRows));
}

void CpuBackend::start_step(const Batch& batch, std::span<std::byte* const> page_addresses,
                            FunctionRef<void(const Step&)> forward) {
  rows_.assign(batch.rows.begin(), batch.rows.end());
  for (BatchRow& row : rows_) static_cast<RowToken&>(row) = propose(row, slots_.data());
  pages_.clear();
  for (const int32_t page : batch.pages) pages_.push_back(page == kNoPage ? nullptr : page_addresses[page]);
  drafting_ = &batch.drafting;
  sampled_.resize(batch.slots());
  top_logits_.resize(batch.top_logits);

  step_ = {describe(batch)};
  step_.rows = rows_.data();
  step_.sequences = batch.sequences.data();
  step_.pages = pages_.data();
  step_.outputs = batch.outputs.data();
  step_.rule_words = batch.rule_words.data();
  step_.raw_logits = raw_logits_.data();
  step_.slots = slots_.data();
  adapter_tiles_ = batch.adapter_tiles();
  step_.adapter_tiles = adapter_tiles_.data();
  forward(step_);
}

void CpuBackend::resume_step(std::span<const uint32_t> masks, FunctionRef<void(const Step&)> rest) {
  step_.masks = masks.data();
  rest(step_);
}

StepResult CpuBackend::finish_step() { return {sampled_, top_logits_, copied_logits_.data<float>()}; }

void CpuBackend::accept_drafts(const Step& step, const Acceptance& acceptance, Rows states, Rows picked) {
  for (int sequence = 0; sequence < acceptance.sequences; ++sequence) {
    const int row = acceptance.settle(step, sequence, drafting_->checked[sequence], true);
    if (!picked.empty()) std::copy_n(states.row<float>(row), picked.width, picked.row<float>(sequence));
  }
}

Step CpuBackend::start_pass(const Step& step, const DraftPass& pass) {
  for (int row = pass.first_row; row < pass.first_row + pass.shape.row_count; ++row)
    draft_rows_[row] = drafting_->rows[row].placed(step);
  return pass.within(step, draft_rows_.data(), drafting_->sequences.data(), drafting_->outputs.data());
}

void CpuBackend::add(Rows terms, Rows sums) {
  pool_.for_each(sums.count, [&](int row, int) {
    float* sum = sums.row<float>(row);
    std::transform(sum, sum + sums.width, terms.row<float>(row), sum, std::plus{});
  });
}

void CpuBackend::embed(const Step& step, const Tables& tables, Rows addend, Rows out) {
  pool_.for_each(out.count, [&](int index, int) {
    auto* to = out.row<float>(index);
    if (index < addend.count) {
      std::memmove(to, addend.row<float>(index), sizeof(float) * out.width);
    } else {
      std::fill_n(to, out.width, 0.0F);
    }
    if (index >= step.row_count) return;
    const auto add = [&](const Table& table, int id, float scale) {
      if (!table.ids.contains(id)) return;
      (table.weight.is_quantized() ? add_quantized_row : kernels_.add_matrix_row)(table.weight, id - table.ids.begin,
                                                                                  scale, to);
    };
    add(tables.tokens, step.rows[index].token, tables.token_scale);
    add(tables.token_types, step.rows[index].token_type, 1);
    add(tables.positions, step.rows[index].position_id, 1);
  });
}

void CpuBackend::rotary_angles(const Step& step, const Rotary& rotary, Rows out) {
  pool_.for_each(out.count, [&](int row, int) {
    for (int column = 0; column < out.width; column += 2) {
      const float angle = rotary.angle(step.rows[row], column / 2, out.width / 2);
      out.row<float>(row)[column] = rotary.gain * std::cos(angle);
      out.row<float>(row)[column + 1] = rotary.gain * std::sin(angle);
    }
  });
}

void CpuBackend::sum_and_normalize(std::span<const float* const> terms, const ResidualUpdate& update) {
  pool_.for_each(update.residual.count,
                 [&](int row, int) { kernels_.update_row(terms.data(), static_cast<int>(terms.size()), update, row); });
}

void CpuBackend::linear(Rows in, const Linear& layer, Rows out) {
  run_linear({.in = in, .layer = layer, .outputs = {0, layer.outputs()}, .out = out});
}

void CpuBackend::linear_partials(Rows in, const Linear& layer, const SumOrder& order, Partials out) {
  run_linear({.in = in,
              .layer = layer,
              .order = &order,
              .outputs = {0, layer.outputs()},
              .out = out.first,
              .part_stride = out.first.count * out.first.stride});
}

ExpertTiles CpuBackend::route(const Routing& routing, Rows in, Rows sorted) {
  pool_.for_each(in.count, [&](int token, int member) { choose_experts(routing, token, scratch(member)); });
  const ExpertTiles tiles = sort_choices(routing, kTaskRows);
  pool_.for_each(sorted.count, [&](int pick, int) { permute_pick(routing, pick, in, sorted); });
  return tiles;
}

void CpuBackend::combine_experts(const Choices& choices, const ExpertResults& from, Partials to) {
  pool_.for_each(to.first.count, [&](int row, int) {
    for (int part = 0; part < to.count; ++part) combine_row(choices, from, part, row, to.part(part));
  });
}

void CpuBackend::gate(const Gating& gating, Rows factors, Rows values) {
  pool_.for_each(values.count, [&](int row, int) {
    kernels_.gate(gating, factors.row<float>(row), values.row<float>(row), values.width);
  });
}

void CpuBackend::cap_logits(Rows logits, float scale, float cap) {
  pool_.for_each(logits.count, [&](int row, int) {
    for (float& logit : std::span(logits.row<float>(row), scale != 1 ? logits.width : 0)) logit *= scale;
    if (cap > 0) kernels_.cap(logits.row<float>(row), logits.width, cap);
  });
}

Rows CpuBackend::round_inputs(Rows in) {
  const Rows rounded{staged_inputs_.data(), DType::BFloat16, in.count, in.width, in.width + kSpareInputs};
  pool_.for_each_in_runs(in.count, [&](int row, int) {
    kernels_.round_to_bfloat16(in.row<float>(row), in.width, rounded.row<uint16_t>(row));
    std::fill_n(rounded.row<uint16_t>(row) + in.width, kSpareInputs, 0);
  });
  return rounded;
}

Rows CpuBackend::make_whole_inputs(const LinearTask& task) {
  const Matrix& matrix = task.layer.weight;
  const Rows whole{staged_inputs_.data(), DType::Float16, task.in.count, task.in.width,
                   WholeInputs::of(matrix).stride()};
  const Leaf all{{{0, matrix.inputs}}};
  const std::span leaves =
      task.order != nullptr ? std::span(task.order->leaves, task.order->leaf_count) : std::span(&all, 1);
  pool_.for_each(whole.count, [&](int row, int) {
    for (const Leaf& leaf : leaves) {
      for (const Range& run : leaf.runs)
        kernels_.make_whole(task.in.row<float>(row), run, matrix, whole.row<int16_t>(row));
    }
  });
  return whole;
}

Rows CpuBackend::make_byte_inputs(const LinearTask& task) {
  const Rows bytes{staged_inputs_.data(), DType::Float32, task.in.count, task.in.width,
                   ByteInputs::kChunkBytes / sizeof(float)};
  pool_.for_each_in_runs(bytes.count, [&](int row, int) {
    kernels_.make_bytes(task.in.row<float>(row), task.layer.weight, bytes.at(row, 0),
                        ptrdiff_t{bytes.count} * ByteInputs::kChunkBytes);
  });
  return bytes;
}

bool CpuBackend::may_narrow_inputs(const Linear& layer) const {
  const Matrix& matrix = layer.weight;
  return !reproducible_ && !layer.keeps_inputs && matrix.is_quantized() && matrix.format != WeightFormat::Fp8 &&
         matrix.dtype != DType::Float32;
}

// Few rows of 8-bit codes wait for memory, so they keep their 16 bits. Bytes take all inputs as one chain.
bool CpuBackend::takes_bytes(const LinearTask& whole, bool has_many_rows) const {
  const Matrix& matrix = whole.layer.weight;
  if (!may_narrow_inputs(whole.layer)) return false;
  const BlockFormat format = blocks_of(matrix.format);
  if (format.bits > kernels_.byte_code_bits || (format.bits == 8 && !has_many_rows)) return false;
  if (whole.order == nullptr) return true;
  int covered = 0;
  for (const Leaf& leaf : std::span(whole.order->leaves, whole.order->leaf_count))
    covered += leaf.runs[0].size() + leaf.runs[1].size();
  return whole.order->part_count == 1 && covered == matrix.inputs;
}

// In place, a block's rows lie a power of two apart and push each other out of the caches.
Rows CpuBackend::block_inputs(Rows in) {
  constexpr int kRowsEach = 8;
  const Rows blocked{staged_inputs_.data(), DType::Float32, in.count, in.width, kWidenedInputs};
  pool_.for_each_in_runs(ceil_div(in.count, kRowsEach), [&](int task, int) {
    for (int k = 0; k < in.width; k += kWidenedInputs) {
      for (int row = task * kRowsEach; row < std::min((task + 1) * kRowsEach, in.count); ++row) {
        std::copy_n(in.row<float>(row) + k, std::min(kWidenedInputs, in.width - k),
                    blocked.row<float>(row) + ptrdiff_t{k} * in.count);
      }
    }
  });
  return blocked;
}

Rows CpuBackend::make_slab_inputs(Rows in, int parts) {
  const Rows slabs{staged_inputs_.data(), DType::Float32, in.count, in.width, parts * kSlabInputs / 2};
  pool_.for_each_in_runs(in.count, [&](int row, int) {
    kernels_.make_slabs(in.row<float>(row), in.width, parts, slabs.row<float>(row), slabs.count * slabs.stride);
  });
  return slabs;
}

CpuBackend::TaskShape CpuBackend::task_shape(const LinearTask& whole, int row_blocks) const {
  constexpr int kOnePassRows = 32;  // Of a product over slabs.
  const int all = whole.outputs.size();
  const bool has_many_threads = pool_.size() > 2;
  const int wanted = tasks_wanted(pool_.size());
  if (whole.has_slab_inputs && whole.in.count > kOnePassRows * row_blocks) {
    // Each task reads all of its rows, which takes longer than its arithmetic unless it has many outputs.
    if (all / kTaskOutputs * row_blocks < wanted && has_many_threads && !whole.layer.has_experts())
      row_blocks = ceil_div(whole.in.count, kTaskRows / 2);
    const int tasks = round_up(ceil_div(all, kSlabOutputs), ceil_div(wanted, row_blocks));
    return {round_up(ceil_div(all, tasks), 2 * kPanel), row_blocks};
  }
  const int least = whole.layer.gated || whole.in.count > 6 ? 2 * kPanel : kPanel;
  int outputs = kTaskOutputs;
  while (outputs > least && has_many_threads && all / outputs * row_blocks < wanted) outputs /= 2;
  return {outputs, row_blocks};
}

// Weights that need no splitting gain from slabs once a task's inputs outgrow the second-level cache. Copying bfloat16
// weights is extra work, so they gain later than those that are expanded anyway.
bool CpuBackend::takes_slabs(const LinearTask& whole, int row_blocks) const {
  constexpr int kRowsWorthSplitting = 12;
  constexpr int kCachedInputs = 512 << 10;
  const Matrix& matrix = whole.layer.weight;
  if (!kernels_.has_tiles || reproducible_) return false;
  const int rows = whole.in.count / std::max(row_blocks, 1);
  if (matrix.is_quantized()) return whole.expands_codes && rows * matrix.inputs >= kCachedInputs;
  if (matrix.dtype == DType::BFloat16) return rows * matrix.inputs >= 2 * kCachedInputs;
  return matrix.dtype == DType::Float16 && rows >= kRowsWorthSplitting;
}

Rows CpuBackend::stage_inputs(LinearTask& whole, int row_blocks) {
  constexpr int kRowsWorthExpanding = 8;
  constexpr int kRowsWorthTiles = 32;  // In place of bytes.
  const Matrix& matrix = whole.layer.weight;
  const bool is_worth_expanding = whole.in.count >= kRowsWorthExpanding * row_blocks;
  const bool is_fp8 = matrix.format == WeightFormat::Fp8;
  // Pairs on vectors are no faster than whole numbers, but twice as fast as the float32 that Fp8 takes otherwise.
  whole.expands_codes =
      matrix.is_quantized() && kernels_.takes_pairs(matrix.dtype) &&
      (kernels_.has_tiles ? reproducible_ || is_worth_expanding : is_fp8 && !reproducible_ && is_worth_expanding);
  if (kernels_.has_tiles && may_narrow_inputs(whole.layer))
    whole.expands_codes = whole.in.count >= kRowsWorthTiles * row_blocks;
  whole.has_byte_inputs = !whole.expands_codes && takes_bytes(whole, is_worth_expanding);
  if (whole.has_byte_inputs) {
    whole.order = nullptr;
    return make_byte_inputs(whole);
  }
  whole.has_slab_inputs = takes_slabs(whole, row_blocks);
  if (whole.has_slab_inputs)
    return make_slab_inputs(whole.in, !matrix.is_quantized() && matrix.dtype == DType::Float16 ? 2 : 1);
  if (matrix.is_quantized() && !is_fp8 && !whole.expands_codes) {
    whole.in = make_whole_inputs(whole);
  } else if (matrix.is_quantized() ? whole.expands_codes : kernels_.takes_pairs(matrix.dtype)) {
    whole.in = round_inputs(whole.in);
  } else if (std::min(whole.in.count, kTaskRows) >= rows_worth_widening(kernels_)) {
    return block_inputs(whole.in);
  }
  return {};
}

void CpuBackend::run_linear(LinearTask whole) {
  if (whole.outputs.size() == 0) return;
  const Linear& layer = whole.layer;
  whole.has_half_gates = layer.gated && traits_.gate_group < kPanel;
  const int fewest_blocks = layer.has_experts() ? layer.tiles.count : ceil_div(whole.in.count, kTaskRows);
  const Rows blocked = stage_inputs(whole, fewest_blocks);
  const int blocked_rows = whole.has_slab_inputs || whole.has_byte_inputs ? 0 : rows_worth_widening(kernels_);
  const TaskShape shape = task_shape(whole, fewest_blocks);
  const int column_blocks = ceil_div(whole.outputs.size(), shape.outputs);
  const auto run_task = [&](int index, int member) {
    Range rows = even_part(whole.in.count, shape.row_blocks, index / column_blocks);
    const int first = index % column_blocks * shape.outputs;
    LinearTask task = whole;
    if (layer.has_experts()) {
      const ExpertTile& tile = layer.tiles.tiles[index / column_blocks];
      rows = {tile.first, tile.first + tile.count};
      task.layer.weight = layer.weight.rows(tile.expert * layer.outputs_each, layer.outputs_each);
      if (layer.bias != nullptr) task.layer.bias += sizeof(float) * tile.expert * layer.outputs_each;
    }
    const bool takes_blocks = !blocked.empty() && rows.size() >= blocked_rows;
    task.in = (takes_blocks ? blocked : whole.in).rows(rows.begin, rows.size());
    task.block_stride = takes_blocks ? blocked.count * blocked.stride : 0;
    if (task.has_byte_inputs) task.block_stride *= sizeof(float);
    task.out = whole.out.rows(rows.begin, rows.size());
    task.outputs = {first, std::min(first + shape.outputs, whole.outputs.end)};
    task.scratch = scratch(member);
    kernels_.linear(task);
  };
  pool_.for_each_in_runs(column_blocks * shape.row_blocks, run_task, {layer.following, layer.following_bytes});
}

void CpuBackend::select_outputs(const Step& step, Rows in, Rows out) {
  for (int index = 0; index < step.output_count; ++index) {
    std::copy_n(in.row<float>(step.outputs[index].row), in.width, out.row<float>(index));
  }
}

Sampled CpuBackend::sample_row(const Step& step, const Output& output, Rows row, int member) {
  const std::span<float> logits(row.row<float>(0), row.width);
  if (output.copy_to >= 0) std::ranges::copy(logits, copied_logits_.data<float>() + output.copy_to * logits.size());
  return sample_output(kernels_, step, output, logits, top_logits_, scratch(member));
}

void CpuBackend::sample(const Step& step, Rows logits) {
  pool_.for_each(step.output_count, [&](int index, int member) {
    const Output& output = step.outputs[index];
    step.record(index, sample_row(step, output, logits.rows(index, 1), member), step.sampled_position(output),
                sampled_.data());
  });
}

void CpuBackend::shortlist(const Step& step, Rows logits, int first_token, Rows lists, Rows whole) {
  pool_.for_each(step.output_count, [&](int index, int) {
    const Output& output = step.outputs[index];
    const std::span<float> row(logits.row<float>(index), logits.width);
    std::fill_n(lists.row<int32_t>(index), lists.width, 0);
    if (output.needs_whole_row()) {
      std::ranges::copy(row, whole.row<float>(whole_rows_before(step, index)));
    } else {
      write_shortlist(kernels_, step, output, row, first_token, *reinterpret_cast<Shortlist*>(lists.at(index, 0)));
    }
  });
}

void CpuBackend::sample_gathered(const Step& step, Rows lists, Rows whole) {
  pool_.for_each(step.output_count, [&](int index, int member) {
    const Output& output = step.outputs[index];
    const Sampled sampled =
        output.needs_whole_row()
            ? sample_row(step, output, whole.rows(whole_rows_before(step, index), 1), member)
            : choose_from_shortlists(step, output, lists_of_output(lists, step.output_count, index));
    step.record(index, sampled, step.sampled_position(output), sampled_.data());
  });
}

}  // namespace shardwise::cpu
