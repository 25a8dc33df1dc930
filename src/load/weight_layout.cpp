#include "load/weight_layout.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

Selection all_of(int size) { return select_range(size, {0, size}); }

class LayoutBuilder {
 public:
  LayoutBuilder(const ModelSpec& spec, const Shard& shard, int gate_group, WeightStore& store)
      : spec_(spec), shard_(shard), gate_group_(gate_group), store_(store), hidden_(padded(spec.hidden)) {}

  Weights model() {
    Weights weights;
    Tables& tables = weights.tables;
    tables.token_scale = spec_.embedding_scale;
    tables.tokens = {store_.matrix(vocabulary_rows("tokens")), shard_.vocabulary};
    if (spec_.learned_positions) {
      const Selection rows = select_range(spec_.context, shard_.positions);
      tables.positions = {
          store_.matrix({padded(shard_.positions.size()), hidden_, {{"positions", rows, all_of(spec_.hidden)}}}),
          shard_.positions};
    }
    if (spec_.token_types > 0) {
      const Selection rows = select_range(spec_.token_types, shard_.token_types);
      tables.token_types = {
          store_.matrix({padded(shard_.token_types.size()), hidden_, {{"token_types", rows, all_of(spec_.hidden)}}}),
          shard_.token_types};
    }
    if (spec_.embedding != spec_.hidden) {
      weights.project_in.weight = store_.matrix(whole("project_in", spec_.hidden, spec_.embedding));
      weights.project_out.weight = store_.matrix(whole("project_out", spec_.embedding, spec_.hidden));
    }
    if (spec_.embedding_norm) weights.embedding_norm = norm("embedding_norm", true);
    for (size_t index = 0; index < spec_.layers.size(); ++index) {
      weights.layers.push_back(layer(str_cat("layers.", index, "."), spec_.layers[index].has_experts));
    }
    if (spec_.final_norm) weights.final_norm = norm("final_norm", false);
    if (spec_.norm_placement == NormPlacement::After) move_norms_to_their_readers(weights);

    const Assembly head = vocabulary_rows("head");
    weights.head = {spec_.tied_head ? tables.tokens.weight : store_.matrix(head), bias(head, spec_.head_bias)};
    weights.rotary = {store_.exact(spec_.rotary_frequencies),
                      spec_.rotary_gain,
                      spec_.rotary_scaling,
                      spec_.rotary_threshold,
                      spec_.rotary_factor,
                      store_.exact(spec_.long_rotary_frequencies)};
    weights.local_rotary = {store_.exact(spec_.local_rotary_frequencies)};
    weights.alibi_slopes = store_.exact(spec_.alibi_slopes);
    return weights;
  }

 private:
  LayerWeights layer(const std::string& prefix, bool has_experts) {
    const bool kept = spec_.norm_placement != NormPlacement::Before;
    LayerWeights layer;
    layer.attention_norm = norm(prefix + "attention_norm", kept);
    if (spec_.block != BlockLayout::ParallelSharedNorm) layer.mlp_norm = norm(prefix + "mlp_norm", kept);

    if (spec_.head_norms) {
      layer.query_norm = norm(prefix + "query_norm", false, spec_.head_dim);
      layer.key_norm = norm(prefix + "key_norm", false, spec_.head_dim);
    }
    if (spec_.output_norms) {
      layer.attention_out_norm = norm(prefix + "attention_out_norm", false);
      layer.down_norm = norm(prefix + "down_norm", false);
    }

    const Assembly qkv = qkv_rows(prefix);
    layer.qkv = {store_.matrix(qkv), bias(qkv, spec_.qkv_bias)};
    const Selection attended = is_quantized() ? blocks(spec_.heads * shard_.head_stride, shard_.attention_inputs, 0)
                                              : heads(spec_.heads, shard_.heads, 0);
    const Assembly out =
        matrix(hidden_, shard_.attention_inputs.size(), {{prefix + "attention_out", all_of(spec_.hidden), attended}});
    layer.attention_out_bias = bias(out, spec_.attention_out_bias);
    if (spec_.block == BlockLayout::Sequential) layer.attention_out.weight = store_.matrix(out);
    has_experts ? add_experts(prefix, layer) : add_mlp(prefix, out, layer);
    return layer;
  }

  void add_mlp(const std::string& prefix, const Assembly& attention_out, LayerWeights& layer) {
    const MlpShare& share = shard_.mlp;
    const Assembly up =
        matrix((spec_.gated_mlp ? 2 : 1) * share.width(), hidden_, up_rows(prefix, spec_.mlp, share, 0));
    layer.up = {store_.matrix(up), bias(up, spec_.mlp_bias), spec_.activation, spec_.gated_mlp};

    const bool parallel = spec_.block != BlockLayout::Sequential;
    const int offset = parallel ? attention_out.inputs : 0;
    Assembly down = matrix(hidden_, offset + share.inputs.size(),
                           {{prefix + "down", all_of(spec_.hidden), down_columns(spec_.mlp, share, offset)}});
    layer.down_bias = bias(down, spec_.mlp_bias);
    if (parallel) down.pieces.push_back(attention_out.pieces.front());
    layer.down.weight = store_.matrix(down);
  }

  void add_experts(const std::string& prefix, LayerWeights& layer) {
    const MlpShare& share = shard_.expert;
    const int up_each = 2 * share.width();
    std::vector<Piece> ups;
    std::vector<Piece> downs;
    for (int expert = 0; expert < spec_.experts; ++expert) {
      const std::string own = str_cat(prefix, "experts.", expert, ".");
      std::ranges::move(up_rows(own, spec_.expert_mlp, share, expert * up_each), std::back_inserter(ups));
      downs.push_back({own + "down", select_range(spec_.hidden, {0, spec_.hidden}, expert * hidden_),
                       down_columns(spec_.expert_mlp, share, 0)});
    }
    layer.router.weight = store_.matrix(whole(prefix + "router", spec_.experts, spec_.hidden));
    layer.up = {store_.matrix(matrix(spec_.experts * up_each, hidden_, std::move(ups))), nullptr, spec_.activation,
                true, up_each};
    layer.down = {.weight = store_.matrix(matrix(spec_.experts * hidden_, share.inputs.size(), std::move(downs))),
                  .outputs_each = hidden_};
  }

  Selection heads(int total, Range taken, int to) const {
    const int size = spec_.head_dim;
    return select_groups(total * size, {taken.begin * size, taken.end * size}, size, shard_.head_stride, to);
  }

  bool is_quantized() const { return spec_.quantization != WeightFormat::Dense; }

  static Selection blocks(int inputs, Range taken, int to) {
    const int first = taken.begin / kBlockInputs;
    return select_range(ceil_div(inputs, kBlockInputs), {first, first + taken.size() / kBlockInputs},
                        to / kBlockInputs);
  }

  Selection all_inputs(int count) const { return all_of(stored_width(count, spec_.quantization)); }

  Assembly matrix(int outputs, int inputs, std::vector<Piece> pieces) const {
    Assembly result{outputs, inputs, std::move(pieces)};
    result.format = quantization_of(spec_, result.pieces.front().tensor + result.suffix);
    return result;
  }

  Assembly qkv_rows(const std::string& prefix) const {
    const int keys = shard_.attention_width();
    const int values = keys + shard_.kv_heads.size() * shard_.head_stride;
    const Selection inputs = all_inputs(spec_.hidden);
    return matrix(shard_.qkv_width(), hidden_,
                  {{prefix + "query", heads(spec_.heads, shard_.heads, 0), inputs},
                   {prefix + "key", heads(spec_.kv_heads, shard_.kv_heads, keys), inputs},
                   {prefix + "value", heads(spec_.kv_heads, shard_.kv_heads, values), inputs}});
  }

  std::vector<Piece> up_rows(const std::string& prefix, int width, const MlpShare& share, int to) const {
    const Selection inputs = all_inputs(spec_.hidden);
    if (!spec_.gated_mlp) return {{prefix + "up", select_range(width, share.columns, to), inputs}};
    const auto groups = [&](int first) {
      return select_groups(width, share.columns, gate_group_, 2 * gate_group_, first);
    };
    return {{prefix + "gate", groups(to), inputs}, {prefix + "up", groups(to + gate_group_), inputs}};
  }

  Selection down_columns(int width, const MlpShare& share, int to) const {
    return is_quantized() ? blocks(width, share.inputs, to) : select_range(width, share.columns, to);
  }

  Assembly vocabulary_rows(const std::string& name) const {
    return matrix(padded(shard_.vocabulary.size()), padded(spec_.embedding),
                  {{name, select_range(spec_.vocabulary, shard_.vocabulary), all_inputs(spec_.embedding)}});
  }

  static Assembly whole(const std::string& name, int outputs, int inputs) {
    return {padded(outputs), padded(inputs), {{name, all_of(outputs), all_of(inputs)}}};
  }

  Vector bias(const Assembly& weight, bool present) { return present ? store_.vector(weight.bias()) : nullptr; }

  Norm norm(const std::string& name, bool replaces_residual) { return norm(name, replaces_residual, spec_.hidden); }

  Norm norm(const std::string& name, bool replaces_residual, int width) {
    const Assembly weight{padded(width), 1, {{name, all_of(width), all_of(1)}}};
    std::vector<float> ones(padded(width));
    std::fill_n(ones.begin(), width, 1.0F);
    return {.weight = spec_.norm_weight ? store_.vector(weight) : store_.constant(ones),
            .bias = bias(weight, spec_.norm_bias),
            .kind = spec_.norm,
            .epsilon = spec_.norm_epsilon,
            .width = width,
            .replaces_residual = replaces_residual,
            .offset = spec_.norm_offset};
  }

  static void move_norms_to_their_readers(Weights& weights) {
    Norm carried;  // The first layer reads the embedding as it is.
    for (LayerWeights& layer : weights.layers) {
      std::swap(carried, layer.attention_norm);
      std::swap(carried, layer.mlp_norm);
    }
    weights.final_norm = carried;
  }

  const ModelSpec& spec_;
  const Shard& shard_;
  int gate_group_;
  WeightStore& store_;
  int hidden_;
};

class ListingStore final : public WeightStore {
 public:
  std::map<std::string, Slice> slices;

  Matrix matrix(const Assembly& assembly) override {
    for (const Piece& piece : assembly.pieces) {
      slices[piece.tensor + assembly.suffix] = {
          piece.outputs.span(), piece.inputs.span(), {piece.outputs.whole, piece.inputs.whole}};
    }
    return {};
  }
  Vector vector(const Assembly& assembly) override { return matrix(assembly).data; }
  Vector constant(std::span<const float>) override { return nullptr; }
  const float* exact(std::span<const float>) override { return nullptr; }
};

}  // namespace

WeightFormat quantization_of(const ModelSpec& spec, std::string_view tensor) {
  if (spec.quantization == WeightFormat::Dense || is_vector(tensor) || tensor.ends_with(".router.weight"))
    return WeightFormat::Dense;
  if (tensor.starts_with("layers.")) return spec.quantization;
  return tensor == "tokens.weight" || tensor == "head.weight" ? WeightFormat::Int8 : WeightFormat::Dense;
}

std::map<std::string, Slice> slices_of(const ModelSpec& spec, const Shard& shard) {
  ListingStore store;
  lay_out_weights(spec, shard, kTile, store);
  return std::move(store.slices);
}

std::map<std::string, std::pair<int, int>> required_tensors(const ModelSpec& spec) {
  std::map<std::string, std::pair<int, int>> sizes;
  ModelSpec plain = spec;
  plain.quantization = WeightFormat::Dense;
  for (const auto& [name, slice] : slices_of(plain, ShardPlan(plain, 1).shard(0))) sizes[name] = slice.whole;
  return sizes;
}

std::map<std::string, size_t> stored_bytes(const ModelSpec& spec, DType dtype) {
  std::map<std::string, size_t> bytes;
  for (const auto& [name, slice] : slices_of(spec, ShardPlan(spec, 1).shard(0)))
    bytes[name] = size_of(StoredType(dtype, quantization_of(spec, name))) * slice.whole.first * slice.whole.second;
  return bytes;
}

void check_sources(const ModelSpec& spec, const SourceTensors& sources) {
  for (const auto& [name, size] : required_tensors(spec)) {
    const auto found = sources.find(name);
    if (found == sources.end()) {
      fail(ErrorKind::Checkpoint, "the checkpoint has no tensor for ", name,
           "; use the config that belongs to these weights");
    }
    found->second.check(size.first, size.second);
  }
}

Weights lay_out_weights(const ModelSpec& spec, const Shard& shard, int gate_group, WeightStore& store) {
  return LayoutBuilder(spec, shard, gate_group, store).model();
}

}  // namespace shardwise
