#include "model/block_stack.hpp"

#include <algorithm>

#include "model/blocks/attention.hpp"
#include "model/blocks/compressed_attention.hpp"
#include "model/blocks/latent_attention.hpp"
#include "model/blocks/layer_input.hpp"
#include "model/blocks/mlp.hpp"
#include "model/blocks/moe.hpp"
#include "model/blocks/ngrams.hpp"
#include "model/blocks/parallel.hpp"
#include "model/blocks/scan.hpp"
#include "model/blocks/short_conv.hpp"

namespace shardwise {

void BlockStack::declare_layer(Declarations& out, int layer) {
  const ModelSpec& spec = out.spec;
  // A norm after a block is run as the norm before whatever comes next. The first block then has none.
  if (blocks_.empty() && spec.norm_placement == NormPlacement::After) input_norms_.emplace_back();
  for (const BlockSpec& block : spec.layers[layer]) {
    out.begin(layer);
    const auto* moe = std::get_if<MoeSpec>(&block);
    const bool is_feed = std::holds_alternative<MlpSpec>(block) || moe != nullptr;
    const bool has_mixer = spec.has_streams() && !std::holds_alternative<NgramSpec>(block);
    mixers_.push_back(has_mixer ? make_stream_mixer(out, is_feed ? "mlp_streams_" : "attention_streams_", true)
                                : nullptr);
    out.begin(layer);
    blocks_.push_back({std::visit([&](const auto& kind) { return make_block(kind, out); }, block),
                       &block == &spec.layers[layer].front() ? std::optional(layer) : std::nullopt});
    blocks_.back().is_row_wise = is_feed && (moe == nullptr || !moe->router.by_token);
    input_norms_.push_back(blocks_.back().block->edges().norm);
    ++out.work.blocks;
  }
  blocks_.back().ended_layer = layer;
  if (spec.layer_scales) blocks_.back().residual_scale = out.parameter("scale", select_all(1));
}

void BlockStack::declare_end(Declarations& out, bool feeds_head) {
  const ModelSpec& spec = out.spec;
  const bool has_final_norm = feeds_head && spec.final_norm;
  out.begin(std::nullopt);
  mixers_.push_back(feeds_head && spec.has_streams() ? make_stream_mixer(out, "final_streams_", false) : nullptr);
  out.begin(std::nullopt);
  if (spec.norm_placement != NormPlacement::After)
    input_norms_.push_back(has_final_norm ? out.norm("final_norm", spec.hidden) : Norm{});
  if (has_final_norm && !spec.offsets_final_norm) input_norms_.back().offset = 0;
  branch_scale_ = spec.branch_scale;
  rotary_tables_ = out.rotary_tables();
}

void BlockStack::prepare(const StepContext& step) const {
  for (const auto& [rotary, angles] : rotary_tables_) step.backend.rotary_angles(step, rotary, step.scratch(angles));
}

std::optional<Vector> BlockStack::plain_bias(size_t index) const {
  const BlockEdges& edges = block(index).edges();
  const bool is_plain = edges.output_norm.weight == nullptr && edges.biases[1] == nullptr && branch_scale_ == 1 &&
                        blocks_[index].residual_scale == nullptr;
  return is_plain ? std::optional(edges.biases[0]) : std::nullopt;
}

ResidualUpdate BlockStack::update_after(size_t index, const StepContext& step, const BlockOutput& output) const {
  const BlockEdges& edges = block(index).edges();
  ResidualUpdate update = step.update(input_norms_[index + 1], output);
  std::ranges::copy(edges.biases, update.biases);
  update.sum_norm = edges.output_norm;
  update.branch_scale = branch_scale_;
  update.residual_scale = blocks_[index].residual_scale;
  return update;
}

}  // namespace shardwise
