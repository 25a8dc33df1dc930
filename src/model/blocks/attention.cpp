#include "model/blocks/attention.hpp"

namespace shardwise {
namespace {

class AttentionBlock final : public Block {
 public:
  AttentionBlock(const AttentionSpec& spec, Declarations& out) : heads_(spec, out) {
    output_.declare(out, heads_.split(), heads_.output_matrix(out), spec.out_bias, edges_);
  }

  BlockOutput forward(const StepContext& step) const override {
    heads_.forward(step, output_.inputs(step));
    return output_.forward(step);
  }

  bool starts_with_linear() const override { return heads_.starts_with_linear(); }
  void append(const StepContext& step) const override { heads_.append(step); }

 private:
  AttentionHeads heads_;
  MixerOutput output_;
};

}  // namespace

AttentionHeads::AttentionHeads(const AttentionSpec& spec, Declarations& out)
    : spec_(spec), split_(out.split_heads("attention_out", spec.out_format, spec.heads, spec.head_dim)) {
  const int group = spec.heads / spec.kv_heads;
  const TwoWayLayers two_way = out.spec.images.two_way;
  attention_ = {
      .heads = split_.own,
      .kv_heads = {split_.own.begin / group, ceil_div(split_.own.end, group)},  // A cut group's is held twice.
      .group = group,
      .head_stride = padded(spec.head_dim),
      .scale = spec.scale,
      .cap = spec.score_cap,
      .causal = out.attention.causal,
      .sees_whole_images = two_way == TwoWayLayers::All || (two_way == TwoWayLayers::Windowed && spec.window > 0),
      .window = spec.window,
      .chunked = spec.chunked,
      .sinks = spec.sinks ? out.parameter("sinks", select_range(spec.heads, split_.own)) : nullptr,
      .appends = spec.kv_distance == 0,
      .bfloat16_alibi = spec.bfloat16_alibi,
      .alibi_slopes = out.constant(spec.alibi_slopes),
      .rotary_pairs = static_cast<int>(spec.rotary.frequencies.size()),
      .rotary_layout = spec.rotary.layout};
  out.kv_cache(attention_, spec.kv_heads, spec.kv_distance);
  angles_ = out.rotary_angles(spec.rotary);
  if (spec.indexer.top_k > 0)
    out.sparse_attention(attention_, indexer_.emplace(spec.indexer, out, spec.rotary, 0).keys());
  declare_rules(out);
  declare_projection(out);
}

void AttentionHeads::declare_rules(Declarations& out) {
  const int size = spec_.head_dim;
  const auto norm = [&](const char* module, int total, Range taken) {
    if (!spec_.head_norms) return Norm{};
    if (!spec_.head_norm_weights) return out.weightless_norm(size);
    if (!spec_.norms_span_heads) return out.norm(module, size);
    return out.norm(module, select_heads(total, taken, size), taken.size() * padded(size), total * size);
  };
  const bool has_keys = attention_.appends;
  rules_ = {.heads = attention_.heads.size(),
            .kv_heads = has_keys ? attention_.kv_heads.size() : 0,
            .head_stride = attention_.head_stride,
            .limit = spec_.qkv_limit,
            .query_norm = norm("query_norm", spec_.heads, attention_.heads),
            .key_norm = has_keys ? norm("key_norm", spec_.kv_heads, attention_.kv_heads) : Norm{},
            .value_norm = spec_.value_norm ? out.weightless_norm(size) : Norm{},
            .values_from_keys = spec_.values_from_keys,
            .temperature = {spec_.temperature.gain, spec_.temperature.period, spec_.temperature.lead}};
  if (!spec_.norms_span_heads) return;
  rules_.spanning = {.heads = spec_.heads,
                     .kv_heads = spec_.kv_heads,
                     .first_head = attention_.heads.begin,
                     .first_kv_head = attention_.kv_heads.begin,
                     .uncounted = attention_.heads.begin % attention_.group == 0 ? 0 : 1};
  for (Scratch& squares : squares_) squares = out.scratch(DType::Float32, padded(spec_.heads + spec_.kv_heads));
}

void AttentionHeads::declare_projection(Declarations& out) {
  int outputs = 0;
  const auto add = [&](const char* module, int total, Range taken) {
    qkv_.add(out.name(module), select_heads(total, taken, spec_.head_dim, outputs),
             out.format(module, spec_.qkv_format), spec_.qkv_bias);
    outputs += taken.size() * attention_.head_stride;
  };
  if (spec_.gated) add("attention_gate", spec_.heads, attention_.heads);
  add("query", spec_.heads, attention_.heads);
  projected_ = out.scratch(outputs + 2 * rules_.kv_heads * attention_.head_stride);
  if (attention_.appends) add("key", spec_.kv_heads, attention_.kv_heads);
  if (attention_.appends && !spec_.values_from_keys) add("value", spec_.kv_heads, attention_.kv_heads);
  qkv_.declare(out, outputs, out.attention.inputs > 0 ? out.attention.inputs : out.spec.hidden);
}

Assembly AttentionHeads::output_matrix(const Declarations& out) const {
  return split_.output_matrix(out.name("attention_out"), out.spec.hidden);
}

// One rank gives each column of the squares, and the others zeros. So their all-reduce is a gather, and exact.
void AttentionHeads::adjust(const StepContext& step, HeadRules rules, Rows qkv) const {
  if (rules.spans()) {
    const Rows squares = rules.spanning.squares = step.scratch(squares_[1]);
    if (step.collective.ranks() == 1) {
      step.backend.sum_head_squares(rules, qkv, squares);
    } else {
      const Partials mine = step.collective.partials(step.row_count).narrowed(squares.width);
      step.backend.sum_head_squares(rules, qkv, mine.all());
      step.collective.all_reduce_add_norm(
          mine, {.residual = step.scratch(squares_[0]), .normed = squares, .starts_residual = true});
    }
  }
  if (spec_.head_norms || spec_.value_norm || spec_.values_from_keys || spec_.qkv_limit > 0 ||
      spec_.temperature.gain != 0)
    step.backend.adjust_heads(step, rules, qkv);
}

Attention AttentionHeads::rotating(const StepContext& step) const {
  Attention attention = attention_;
  attention.rotary = step.scratch(angles_).row<float>(0);
  return attention;
}

void AttentionHeads::append(const StepContext& step) const {
  if (indexer_) indexer_->append(step);
  if (!attention_.appends) return;
  const Rows projected = step.scratch(projected_);
  const int first_key = gate_width() + attention_.key_column(0);
  const Rows keys_and_values = projected.columns(first_key, projected.width - first_key);
  qkv_.forward(step, step.normed, projected, first_key);
  HeadRules rules = rules_;
  Attention attention = rotating(step);
  rules.heads = attention.group = 0;
  attention.heads = {};
  adjust(step, rules, keys_and_values);
  step.backend.append_keys(step, attention, keys_and_values);
}

void AttentionHeads::forward(const StepContext& step, Rows out) const {
  const Rows projected = step.scratch(projected_);
  const Rows gates = projected.columns(0, gate_width());
  const Rows qkv = projected.columns(gates.width, projected.width - gates.width);
  if (indexer_) indexer_->append(step);
  const SparseKeys keys = indexer_ ? indexer_->choose(step) : SparseKeys{};
  qkv_.forward(step, step.normed, projected);
  Attention attention = rotating(step);
  if (const std::optional<HeadNorms> norms = step.backend.fused_norms(rules_, attention)) {
    attention.norms = *norms;
  } else {
    adjust(step, rules_, qkv);
  }
  indexer_ ? step.backend.sparse_attention(step, attention, keys, qkv, out)
           : step.backend.attention(step, attention, qkv, out);
  if (spec_.gated) step.backend.gate({.sigmoid = true}, gates, out);
}

std::unique_ptr<Block> make_block(const AttentionSpec& spec, Declarations& out) {
  return std::make_unique<AttentionBlock>(spec, out);
}

}  // namespace shardwise
