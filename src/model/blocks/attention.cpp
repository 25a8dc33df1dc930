#include "model/blocks/attention.hpp"

namespace shardwise {
namespace {

class AttentionBlock final : public Block {
 public:
  AttentionBlock(const AttentionSpec& spec, Declarations& out)
      : heads_(spec, out), inner_(out.inner({&heads_.split()})) {
    const Assembly matrix = heads_.output_matrix(out);
    edges_ = {.norm = out.block_norm("attention_norm"),
              .biases = {out.bias(matrix, spec.out_bias)},
              .output_norm = out.output_norm("attention_out_norm")};
    output_.weight = out.matrix(matrix);
    out.product(output_);
  }

  BlockOutput forward(const StepContext& step) const override {
    heads_.forward(step, step.scratch(inner_));
    return step.project(step.scratch(inner_), output_, heads_.split().order);
  }

 private:
  AttentionHeads heads_;
  Scratch inner_;
  Linear output_;
};

}  // namespace

AttentionHeads::AttentionHeads(const AttentionSpec& spec, Declarations& out)
    : spec_(spec), split_(out.shard.split_heads(spec.heads, spec.head_dim, spec.out_format)) {
  const int group = spec.heads / spec.kv_heads;
  attention_ = {
      .heads = split_.own,
      .kv_heads = {split_.own.begin / group, ceil_div(split_.own.end, group)},  // A cut group's is held twice.
      .group = group,
      .head_stride = padded(spec.head_dim),
      .scale = spec.scale,
      .cap = spec.score_cap,
      .causal = out.spec.causal,
      .window = spec.window,
      .bfloat16_alibi = spec.bfloat16_alibi,
      .alibi_slopes = out.constant(spec.alibi_slopes),
      .rotary_pairs = static_cast<int>(spec.rotary.frequencies.size()),
      .rotary_layout = spec.rotary.layout};
  out.kv_cache(attention_, spec.kv_heads);
  angles_ = out.rotary_angles(spec.rotary);
  rules_ = {.heads = attention_.heads.size(),
            .kv_heads = attention_.kv_heads.size(),
            .head_stride = attention_.head_stride,
            .limit = spec.qkv_limit,
            .query_norm = spec.head_norms ? out.norm("query_norm", spec.head_dim) : Norm{},
            .key_norm = spec.head_norms ? out.norm("key_norm", spec.head_dim) : Norm{}};

  const auto piece = [&](const char* module, int total, Range taken, int to) -> Piece {
    const int size = spec.head_dim;
    return {out.name(module),
            select_groups(total * size, {taken.begin * size, taken.end * size}, size, attention_.head_stride, to),
            all_inputs(out.spec.hidden, spec.qkv_format)};
  };
  const Assembly qkv{.outputs = attention_.value_column(attention_.kv_heads.size()),
                     .inputs = out.hidden,
                     .format = spec.qkv_format,
                     .pieces = {piece("query", spec.heads, attention_.heads, 0),
                                piece("key", spec.kv_heads, attention_.kv_heads, attention_.key_column(0)),
                                piece("value", spec.kv_heads, attention_.kv_heads, attention_.value_column(0))}};
  qkv_ = {.weight = out.matrix(qkv), .bias = out.bias(qkv, spec.qkv_bias)};
  out.product(qkv_);
  projected_ = out.scratch(qkv.outputs);
}

Assembly AttentionHeads::output_matrix(const Declarations& out) const {
  return {.outputs = out.hidden,
          .inputs = split_.held,
          .format = spec_.out_format,
          .pieces = {{out.name("attention_out"), select_all(out.spec.hidden), split_.inputs}}};
}

void AttentionHeads::forward(const StepContext& step, Rows inner) const {
  const Rows qkv = step.scratch(projected_);
  step.backend.linear(step.normed, qkv_, qkv);
  if (spec_.head_norms || spec_.qkv_limit > 0) step.backend.adjust_heads(rules_, qkv);
  Attention attention = attention_;
  attention.rotary = step.scratch(angles_).row<float>(0);
  step.backend.attention(step, attention, qkv, inner.columns(split_.lead, split_.width));
}

std::unique_ptr<Block> make_block(const AttentionSpec& spec, Declarations& out) {
  return std::make_unique<AttentionBlock>(spec, out);
}

}  // namespace shardwise
