#include "model/workspace.hpp"

#include <algorithm>
#include <bit>

namespace shardwise {
namespace {

constexpr ActivationBuffer Activations::* kBuffers[] = {
    &Activations::residual, &Activations::normed,       &Activations::qkv,           &Activations::inner,
    &Activations::narrow,   &Activations::given,        &Activations::angles,        &Activations::selected,
    &Activations::logits,   &Activations::local_angles, &Activations::router_logits, &Activations::routing,
    &Activations::sorted,   &Activations::expert_inner, &Activations::expert_outputs};

ActivationBuffer sized(DType dtype, int rows, int width) { return {dense_rows(nullptr, dtype, rows, width), {}}; }

}  // namespace

Activations::Activations(const ModelSpec& spec, const Shard& shard, int rank, DType dtype, const StepSize& size)
    : residual(sized(DType::Float32, size.rows, padded(spec.hidden))),
      normed(sized(dtype, size.rows, padded(spec.hidden))),
      qkv(sized(dtype, size.rows, shard.qkv_width())),
      inner(sized(dtype, size.rows, shard.inner_width())),
      narrow(sized(dtype, size.rows, spec.embedding != spec.hidden ? padded(spec.embedding) : 0)),
      given(sized(DType::Float32, rank == 0 ? size.embedded : 0, padded(spec.embedding))),
      angles(sized(DType::Float32, size.rows, 2 * static_cast<int>(spec.rotary_frequencies.size()))),
      local_angles(sized(DType::Float32, size.rows, 2 * static_cast<int>(spec.local_rotary_frequencies.size()))),
      selected(sized(dtype, size.outputs, padded(spec.hidden))),
      logits(sized(DType::Float32, size.outputs, padded(rank == 0 ? spec.vocabulary : shard.vocabulary.size()))),
      router_logits(sized(DType::Float32, size.rows, padded(spec.experts))),
      routing(sized(DType::Float32, 6, size.rows * spec.top_k_experts)),
      sorted(sized(dtype, size.rows * spec.top_k_experts, padded(spec.hidden))),
      expert_inner(sized(dtype, size.rows * spec.top_k_experts, shard.expert.inputs.size())),
      expert_outputs(
          sized(DType::Float32, shard.expert.order.part_count * size.rows * spec.top_k_experts, padded(spec.hidden))) {}

void Activations::allocate(Backend& backend) {
  for (const auto member : kBuffers) {
    ActivationBuffer& held = this->*member;
    held.buffer = backend.allocate(held.bytes(), Use::Workspace);
    held.all.data = held.buffer.data();
  }
}

size_t Activations::bytes() const {
  size_t total = 0;
  for (const auto member : kBuffers) total += (this->*member).bytes();
  return total;
}

ScratchShape scratch_shape(const ModelSpec& spec, const Shard& shard, int rank) {
  const int widest =
      std::max({padded(spec.hidden), padded(spec.embedding), shard.inner_width(), shard.expert.inputs.size()});
  const int most = std::max({shard.qkv_width(), 2 * shard.inner_width(), padded(shard.vocabulary.size())});
  return {.heads = shard.heads.size(),
          .kv_heads = shard.kv_heads.size(),
          .head_stride = shard.head_stride,
          .widest_input = widest,
          .gated_outputs = spec.gated_mlp ? 2 * shard.mlp.width() : 0,
          .vocabulary = rank == 0 ? spec.vocabulary : 0,
          .slots_each = std::max(spec.top_k_experts, 1),
          .quantized_values = spec.quantization == WeightFormat::Dense
                                  ? 0
                                  : size_t{1} * most * padded(std::max(spec.hidden, spec.embedding))};
}

size_t page_bytes(const ModelSpec& spec, const Shard& shard, DType dtype) {
  const Attention layer{.kv_heads = shard.kv_heads, .head_stride = shard.head_stride, .cache_type = dtype};
  return layer.layer_bytes() * spec.layers.size();
}

size_t largest_page_bytes(const ModelSpec& spec, const ShardPlan& plan, DType dtype) {
  size_t largest = 0;
  for (int rank = 0; rank < plan.ranks(); ++rank)
    largest = std::max(largest, page_bytes(spec, plan.shard(rank), dtype));
  return largest;
}

StepSize covering(const StepSize& held, const StepSize& needed) {
  const auto grown = [&](int StepSize::* field, int least) {
    if (needed.*field <= held.*field) return held.*field;
    return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(needed.*field, least))));
  };
  return {.rows = grown(&StepSize::rows, 16),
          .outputs = grown(&StepSize::outputs, 1),
          .copies = grown(&StepSize::copies, 1),
          .pages = grown(&StepSize::pages, 256),
          .rule_words = grown(&StepSize::rule_words, 4096),
          .embedded = grown(&StepSize::embedded, 16)};
}

}  // namespace shardwise
