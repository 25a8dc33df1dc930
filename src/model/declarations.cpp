#include "model/declarations.hpp"

#include <algorithm>
#include <utility>

#include "model/draft_spec.hpp"

namespace shardwise {
namespace {

constexpr size_t kAlignment = 256;

double read_share(const Linear& layer, int rows_each) {
  return layer.has_experts() ? std::min(1.0, 1.0 * rows_each * layer.outputs_each / layer.weight.outputs) : 1;
}

}  // namespace

size_t DeclaredWeight::bytes() const { return round_up(matrix().row_bytes() * assembly.outputs, kAlignment); }

size_t Requirements::weight_bytes() const {
  size_t total = 0;
  for (const DeclaredWeight& weight : weights) total += weight.bytes();
  return total;
}

size_t Requirements::host_bytes() const {
  size_t total = 0;
  for (const DeclaredWeight& weight : weights) total += weight.on_host ? weight.bytes() : 0;
  return total;
}

Declarations::Declarations(const ModelSpec& spec, const Shard& shard, DType dtype, const BackendTraits& traits,
                           CacheFormat cache_format, const Requirements* loaded, int logged_tokens)
    : spec(spec),
      shard(shard),
      hidden(padded(spec.hidden)),
      activations(traits.activations),
      gate_group(traits.gate_group),
      attention{.causal = spec.causal},
      all_(std::make_shared<Listing>(Listing{dtype, cache_format, loaded, logged_tokens, !traits.uses_host_memory})) {
  all_->listed.scratch.vocabulary = shard.rank == 0 && shard.is_last_stage() ? spec.vocabulary : 0;
}

Declarations::Declarations(const Declarations& model, const ModelSpec& spec, const Shard& shard, bool lags)
    : spec(spec),
      shard(shard),
      hidden(padded(spec.hidden)),
      activations(model.activations),
      gate_group(model.gate_group),
      all_(model.all_),
      root_(kDraftPrefix),
      has_windows_(!lags) {
  int& vocabulary = all_->listed.scratch.vocabulary;
  if (vocabulary > 0) vocabulary = std::max(vocabulary, spec.vocabulary);
}

void Declarations::begin(std::optional<int> layer) {
  layer_ = layer.value_or(0);
  prefix_ = layer ? "layers." + std::to_string(*layer) + "." : "";
  all_->used[static_cast<size_t>(Arena::Shared)] = 0;
  transient_ = {};
}

std::byte* Declarations::add(DeclaredWeight weight) {
  for (Piece& piece : weight.assembly.pieces) piece.module.insert(0, root_);
  all_->listed.weights.push_back(std::move(weight));
  return all_->loaded != nullptr ? all_->loaded->weights[all_->listed.weights.size() - 1].data : nullptr;
}

MatrixFormat Declarations::format(const std::string& module, WeightFormat usual) const {
  const auto named = spec.formats.find(name(module));
  return named != spec.formats.end() ? named->second : usual;
}

// Padding heads would move a checkpoint's groups off the blocks.
Split Declarations::split_heads(const std::string& module, WeightFormat usual, int heads, int head_dim,
                                int unit) const {
  MatrixFormat own = format(module, usual);
  const bool scales_whole_rows = has_group_scales(own.codes) && own.group == 0 && blocks_of(own.codes).groups() == 0;
  if (own != usual && head_dim != padded(head_dim) && !scales_whole_rows) own = {};
  return shard.split_heads(heads, head_dim, own, unit);
}

Split Declarations::split_columns(const std::string& module, WeightFormat usual, int columns) const {
  return shard.split_columns(columns, format(module, usual));
}

Matrix Declarations::matrix(Assembly assembly) {
  const auto number = static_cast<int>(all_->listed.weights.size());
  const DeclaredWeight weight{
      .kind = DeclaredWeight::Kind::Matrix, .dtype = all_->dtype, .assembly = std::move(assembly), .partner = number};
  Matrix matrix = weight.matrix();
  matrix.data = add(weight);
  matrix.number = number;
  matrix.is_offloaded = all_->loaded != nullptr && all_->loaded->weights[number].is_offloaded();
  matrix.fp8_inputs = weight.assembly.format.fp8_inputs;
  if (has_group_scales(matrix.format)) {
    matrix.scales = weight.assembly.groups();
    matrix.scales.data = reinterpret_cast<const float*>(
        add({.kind = DeclaredWeight::Kind::Scales, .assembly = weight.assembly.group_scales(), .partner = number}));
  }
  return matrix;
}

std::span<DeclaredWeight> Declarations::weights_of(const Matrix& matrix) {
  return std::span(all_->listed.weights).subspan(matrix.number, has_group_scales(matrix.format) ? 2 : 1);
}

Matrix Declarations::token_table(Assembly assembly) {
  const Matrix table = matrix(std::move(assembly));
  all_->token_tables.insert(table.number);
  for (DeclaredWeight& weight : weights_of(table)) weight.role = WeightRole::TokenTable;
  return table;
}

Matrix Declarations::table(Assembly assembly) {
  const DeclaredWeight weight{.kind = DeclaredWeight::Kind::Table,
                              .dtype = all_->dtype,
                              .assembly = std::move(assembly),
                              .on_host = all_->has_own_memory};
  Matrix matrix = weight.matrix();
  matrix.data = add(weight);
  return matrix;
}

Vector Declarations::bias(const Assembly& weight, bool is_present) {
  if (!is_present) return nullptr;
  return add({.kind = DeclaredWeight::Kind::Vector, .dtype = activations, .assembly = weight.bias()});
}

std::byte* Declarations::constant(const std::vector<float>& values, DType dtype) {
  if (values.empty()) return nullptr;
  const auto [known, is_new] = constants_.try_emplace({dtype, values});
  if (is_new) known->second = add_constant(values, dtype);
  return known->second;
}

std::byte* Declarations::add_constant(std::vector<float> values, DType dtype) {
  const Assembly shape{.outputs = static_cast<int>(values.size()), .inputs = 1};
  return add(
      {.kind = DeclaredWeight::Kind::Constant, .dtype = dtype, .assembly = shape, .constant = std::move(values)});
}

const float* Declarations::own_constant(std::vector<float> values) {
  return reinterpret_cast<const float*>(add_constant(std::move(values), DType::Float32));
}

const float* Declarations::constant(const std::vector<float>& values) {
  return reinterpret_cast<const float*>(constant(values, DType::Float32));
}

const float* Declarations::parameter(Assembly assembly) {
  return reinterpret_cast<const float*>(
      add({.kind = DeclaredWeight::Kind::Parameter, .assembly = std::move(assembly)}));
}

const float* Declarations::parameter(const std::string& module, Selection taken) {
  return parameter({.outputs = taken.span().size(), .inputs = 1, .pieces = {{name(module), taken, all_inputs(1)}}});
}

Convolution Declarations::convolution(int channels, std::vector<Piece> pieces, int taps, bool has_bias) {
  for (Piece& piece : pieces) piece.inputs = {taps, taps, select_all(taps, kTaps - taps)};
  const Assembly weights{.outputs = channels, .inputs = kTaps, .pieces = std::move(pieces)};
  return {parameter(weights), has_bias ? parameter(weights.bias()) : nullptr};
}

Norm Declarations::weightless_norm(int width) {
  std::vector<float> ones(width, 1);
  ones.resize(padded(width));
  return {.weight = constant(ones, activations), .kind = spec.norm, .epsilon = spec.norm_epsilon, .width = width};
}

Norm Declarations::norm(const std::string& module, Selection weights, int stored, int width) {
  const Assembly weight{.outputs = stored, .inputs = 1, .pieces = {{name(module), std::move(weights), all_inputs(1)}}};
  return {.weight = spec.norm_weight
                        ? add({.kind = DeclaredWeight::Kind::Vector, .dtype = activations, .assembly = weight})
                        : weightless_norm(width).weight,
          .bias = bias(weight, spec.norm_bias),
          .kind = spec.norm,
          .epsilon = spec.norm_epsilon,
          .width = width,
          .offset = spec.norm_offset};
}

Norm Declarations::norm(const std::string& module, int width, bool replaces_residual) {
  Norm whole = norm(module, select_all(width), padded(width), width);
  whole.replaces_residual = replaces_residual;
  return whole;
}

Norm Declarations::layer_norm(const std::string& module, int width, float epsilon) {
  const Assembly weight{
      .outputs = padded(width), .inputs = 1, .pieces = {{name(module), select_all(width), all_inputs(1)}}};
  return {.weight = add({.kind = DeclaredWeight::Kind::Vector, .dtype = activations, .assembly = weight}),
          .bias = bias(weight, true),
          .kind = NormKind::Layer,
          .epsilon = epsilon,
          .width = width};
}

Norm Declarations::streams_norm(const std::string& module) {
  const int all = spec.streams.count * hidden;
  return norm(module, select_all(all), all, hidden);
}

Norm Declarations::block_norm(const std::string& module) {
  return spec.input_norms ? norm(module, spec.hidden, spec.norm_placement != NormPlacement::Before) : Norm{};
}

Norm Declarations::output_norm(const std::string& module) {
  if (!spec.output_norms) return {};
  Norm output = norm(module, spec.hidden);
  if (spec.output_norm_epsilon > 0) output.epsilon = spec.output_norm_epsilon;
  return output;
}

void Declarations::count_work(const Linear& layer, int rows_each) {
  const Matrix& weight = layer.weight;
  (layer.has_experts() ? work.expert_bytes : work.bytes) += static_cast<double>(weight.row_bytes()) * weight.outputs;
  if (layer.has_experts()) work.expert_share = read_share(layer, rows_each);
  const double weights = 1.0 * rows_each * layer.outputs() * weight.inputs;
  const double quantized = work.quantized_share * work.weights + (weight.is_quantized() ? weights : 0);
  work.weights += weights;
  work.quantized_share = quantized / std::max(work.weights, 1.0);
}

// Only products can read the CPU's layout, so a table that a head is tied to must stay.
void Declarations::note_reading(const Linear& layer, int rows_each) {
  const WeightRole role = all_->token_tables.contains(layer.weight.number) ? WeightRole::Resident
                          : layer.has_experts()                            ? WeightRole::RoutedExperts
                          : is_drafter()                                   ? WeightRole::Drafter
                                                                           : WeightRole::Product;
  for (DeclaredWeight& weight : weights_of(layer.weight)) {
    weight.role = role;
    if (!is_drafter()) weight.read_share = read_share(layer, rows_each);
  }
  if (layer.weight.is_offloaded) all_->offloaded.push_back({layer, rows_each});
}

void Declarations::mlp(const Linear& up, const Linear& down, int rows_each) {
  if (down.weight.is_offloaded) all_->offloaded.back().rows_each = rows_each;
  for (const Linear* layer : {&up, &down}) {
    for (DeclaredWeight& weight : weights_of(layer->weight)) {
      weight.partner = up.weight.number;
      if (!is_drafter()) weight.read_share = read_share(down, rows_each);
      if (weight.role == WeightRole::Product) weight.role = WeightRole::Mlp;
    }
  }
}

void Declarations::product(Linear& layer, int rows_each) {
  count_work(layer, rows_each);
  note_reading(layer, rows_each);
  const Matrix& weight = layer.weight;
  ScratchShape& shape = all_->listed.scratch;
  shape.widest_input = std::max(shape.widest_input, weight.inputs);
  shape.slots_each = std::max(shape.slots_each, rows_each);
  if (layer.gated && !layer.has_experts()) shape.gated_outputs = std::max(shape.gated_outputs, weight.outputs);
  if (weight.fp8_inputs) shape.widest_fp8_input = std::max(shape.widest_fp8_input, weight.inputs);
  if (weight.is_quantized())
    shape.quantized_values = std::max(shape.quantized_values, size_t{1} * layer.outputs() * weight.inputs);

  if (weight.outputs == 0) return;
  Linear*& last = all_->last_products[weight.is_offloaded ? 1 : 0];
  if (last != nullptr && !layer.has_experts()) {  // Which experts are read is not known in time.
    last->following = weight.data;
    last->following_bytes = weight.row_bytes() * weight.outputs;
  }
  last = &layer;
}

Scratch Declarations::scratch(int width, int rows_each, Arena arena) {
  return scratch(activations, width, rows_each, arena);
}

Scratch Declarations::scratch(DType dtype, int width, int rows_each, Arena arena) {
  const auto index = static_cast<size_t>(arena);
  const Scratch scratch{
      .dtype = dtype, .width = width, .rows_each = rows_each, .arena = arena, .offset = all_->used[index]};
  all_->used[index] += round_up(size_of(dtype) * width * rows_each, kAlignment);
  all_->listed.arenas[index] = std::max(all_->listed.arenas[index], all_->used[index]);
  return scratch;
}

Scratch Declarations::transient(int width) {
  if (width > transient_.width) transient_ = scratch(DType::Float32, width);
  return transient_;
}

Scratch Declarations::inner(std::initializer_list<const Split*> splits, int rows_each) {
  std::vector<int> shape{rows_each};
  int held = 0;
  int owned = 0;
  for (const Split* split : splits) {
    shape.insert(shape.end(), {split->held, split->lead, split->width});
    held += split->held;
    owned += split->width;
  }
  if (held == owned) return scratch(held, rows_each);
  const auto [known, is_new] = padded_inners_.try_emplace(shape);
  if (is_new) known->second = scratch(held, rows_each, Arena::Kept);
  return known->second;
}

size_t Declarations::add_state(StateSpec state) {
  if (state.window == 0) work.cache_bytes += static_cast<double>(state.bytes) / kPageTokens;
  if (!has_windows_ || state.window >= spec.context) state.window = 0;
  all_->states.push_back(state);
  return all_->states.size() - 1;
}

CacheLayout::Place Declarations::place_of(size_t state) const {
  return all_->loaded != nullptr ? all_->loaded->cache.places[state] : CacheLayout::Place{};
}

int Declarations::cache_groups() const {
  return all_->loaded != nullptr ? static_cast<int>(all_->loaded->cache.windows.size()) : 1;
}

void Declarations::kv_cache(Attention& layer, int kv_heads, int distance) {
  layer.cache_type = all_->dtype;
  layer.cache_format = all_->cache_format;
  if (distance == 0) {
    state_of_layer_[layer_] = add_state({.bytes = layer.layer_bytes(),
                                         .whole_bytes = layer.head_bytes() * kv_heads,
                                         .window = layer.window,
                                         .usual_bytes = layer.head_bytes() * ceil_div(kv_heads, shard.ranks)});
  }
  const CacheLayout::Place place = place_of(state_of_layer_.at(layer_ - distance));
  layer.cache_group = place.group;
  layer.cache_groups = cache_groups();
  layer.layer_offset = place.offset;
  ScratchShape& shape = all_->listed.scratch;
  shape.has_latents = shape.has_latents || layer.latent > 0;
  shape.heads = std::max(shape.heads, layer.heads.size());
  shape.kv_heads = std::max(shape.kv_heads, layer.kv_heads.size());
  shape.head_stride = std::max(shape.head_stride, layer.head_stride);
}

PagedRows Declarations::paged_rows(size_t row_bytes, int ratio, int window) {
  PagedRows rows{.row_bytes = row_bytes, .ratio = ratio, .cache_groups = cache_groups()};
  const size_t bytes = rows.page_bytes();
  const CacheLayout::Place place =
      place_of(add_state({.bytes = bytes, .whole_bytes = bytes, .window = window, .usual_bytes = bytes}));
  rows.cache_group = place.group;
  rows.offset = place.offset;
  return rows;
}

PooledKeys Declarations::pooled_keys(int head_stride, int ratio, bool are_attended) {
  PooledKeys keys{.head_stride = head_stride,
                  .dtype = all_->dtype,
                  .format = are_attended ? all_->cache_format : CacheFormat::Dense};
  keys.rows = paged_rows(keys.row_bytes(), ratio, 0);
  all_->listed.scratch.head_stride = std::max(all_->listed.scratch.head_stride, head_stride);
  return keys;
}

Scratch Declarations::chosen_keys(const IndexerSpec& indexer) {
  int& ratio = all_->listed.scratch.choice_ratio;
  ratio = ratio == 0 ? indexer.ratio : std::min(ratio, indexer.ratio);
  const auto [known, is_new] = chosen_keys_.try_emplace(indexer.top_k);
  if (is_new) known->second = scratch(DType::Float32, indexer.top_k, 1, Arena::Kept);
  return known->second;
}

void Declarations::sparse_attention(const Attention& layer, const SparseKeys& keys) {
  size_t& bytes = all_->listed.scratch.sparse_bytes;
  bytes = std::max(bytes, layer.head_bytes() * ceil_div(keys.most(layer, spec.context), kPageTokens));
}

StatePlace Declarations::recurrent_state(size_t slot_bytes, int slots, int all_slots) {
  StatePlace place = all_->loaded != nullptr ? all_->loaded->cache.state : StatePlace{};
  place.first_slot = all_->recurrent.own;
  place.logged = logged_tokens();
  all_->recurrent = {.bytes = std::max(all_->recurrent.bytes, round_up(slot_bytes, kAlignment)),
                     .own = all_->recurrent.own + slots,
                     .usual = all_->recurrent.usual + ceil_div(all_slots, shard.ranks)};
  return place;
}

void Declarations::head_product(const HeadLinear& layer) {
  all_->listed.scratch.head_inputs = std::max(all_->listed.scratch.head_inputs, layer.weight.inputs);
}

void Declarations::scan(const Scan& layer) {
  Scan& largest = all_->listed.scratch.scan;
  largest.heads.end = std::max(largest.heads.end, layer.heads.size());
  largest.key_heads.end = std::max(largest.key_heads.end, layer.key_heads.size());
  largest.key_stride = std::max(largest.key_stride, layer.key_stride);
  largest.value_stride = std::max(largest.value_stride, layer.value_stride);
}

Scratch Declarations::rotary_angles(const RotarySpec& rotary) {
  if (rotary.frequencies.empty()) return {};
  const auto known = std::ranges::find_if(rotaries_, [&](const RotarySpec* other) { return *other == rotary; });
  if (known != rotaries_.end()) return rotary_tables_[known - rotaries_.begin()].angles;
  rotaries_.push_back(&rotary);
  rotary_tables_.push_back({{.frequencies = constant(rotary.frequencies),
                             .gain = rotary.gain,
                             .scaling = rotary.scaling,
                             .threshold = rotary.threshold,
                             .factor = rotary.factor,
                             .long_frequencies = constant(rotary.long_frequencies),
                             .axes = constant(spec.images.rotary_axes)},
                            scratch(DType::Float32, 2 * static_cast<int>(rotary.frequencies.size()), 1, Arena::Kept)});
  return rotary_tables_.back().angles;
}

Requirements Declarations::finish(CacheLayout cache) {
  all_->listed.cache = std::move(cache);
  all_->listed.scratch.cache_groups = static_cast<int>(all_->listed.cache.windows.size());
  return std::move(all_->listed);
}

}  // namespace shardwise
