#include "model/blocks/moe.hpp"

#include <algorithm>

#include "model/blocks/mlp.hpp"

namespace shardwise {
namespace {

/// Every rank routes for itself, and holds its columns of every expert. A slot is one choice of one token.
class MoeBlock final : public Block {
 public:
  MoeBlock(const MoeSpec& spec, Declarations& out) : spec_(spec) {
    edges_ = {.norm = out.block_norm("mlp_norm")};
    router_.weight = out.matrix(whole_matrix(out.name("router"), spec.experts, out.spec.hidden));
    out.product(router_);
    const Split& split = columns_.emplace(spec.expert, out, spec.experts, spec.top_k).split();
    down_ = {.weight = out.matrix(columns_->down_matrix(out)), .outputs_each = out.hidden};
    out.product(down_, spec.top_k);

    logits_ = out.scratch(DType::Float32, padded(spec.experts));
    for (Scratch& words : choices_) words = out.scratch(DType::Float32, spec.top_k);
    tiles_ = out.scratch(DType::Float32, sizeof(ExpertTile) / sizeof(float), spec.top_k);
    sorted_ = out.scratch(out.hidden, spec.top_k);
    inner_ = out.inner({&split}, spec.top_k);
    outputs_ = out.scratch(DType::Float32, out.hidden, split.order.part_count * spec.top_k);
  }

  BlockOutput forward(const StepContext& step) const override {
    const Choices choices{.top_k = spec_.top_k,
                          .experts = step.scratch(choices_[0]).row<int32_t>(0),
                          .slots = step.scratch(choices_[1]).row<int32_t>(0),
                          .weights = step.scratch(choices_[2]).row<float>(0)};
    const Rows logits = step.scratch(logits_);
    const Rows sorted = step.scratch(sorted_);
    const SumOrder& order = columns_->split().order;
    const Partials outputs{step.scratch(outputs_).rows(0, sorted.count), order.part_count};

    step.backend.linear(step.normed, router_, logits);
    if (step.arithmetic == Arithmetic::Unlike) adopt_from_rank_0(step, logits);  // Or a near tie could split the ranks.
    Linear down = down_;
    down.tiles = step.backend.route({.logits = logits.columns(0, spec_.experts),
                                     .normalizes = spec_.normalizes,
                                     .choices = choices,
                                     .tiles = reinterpret_cast<ExpertTile*>(step.scratch(tiles_).data)},
                                    step.normed, sorted);
    columns_->forward(step, sorted, step.scratch(inner_), down.tiles);
    step.backend.linear_partials(step.scratch(inner_), down, order, outputs);
    return combine(step, choices, outputs);
  }

 private:
  static void adopt_from_rank_0(const StepContext& step, Rows dense) {
    const int total = dense.count * dense.width;
    const int most = step.residual.count * step.residual.width;
    for (int first = 0; first < total; first += most)
      step.collective.broadcast(dense.row<int32_t>(0) + first, std::min(most, total - first));
  }

  // Weighing a rank's part rounds otherwise than weighing the whole, so for the same bits each choice is a term of the
  // all-reduce.
  static BlockOutput combine(const StepContext& step, const Choices& choices, Partials outputs) {
    const bool keeps_order = step.arithmetic == Arithmetic::Reproducible;
    const int terms = keeps_order ? choices.top_k : 1;
    const Partials partials = step.collective.partials(step.row_count * terms);
    step.backend.combine_experts(keeps_order ? choices.one_by_one() : choices, outputs, partials);
    return {.partials = partials, .terms = terms, .scales = keeps_order ? choices.weights : nullptr};
  }

  const MoeSpec& spec_;
  Linear router_;
  std::optional<MlpColumns> columns_;  // Declared after the router.
  Linear down_;
  Scratch logits_;
  Scratch choices_[3];
  Scratch tiles_;
  Scratch sorted_;
  Scratch inner_;
  Scratch outputs_;
};

}  // namespace

std::unique_ptr<Block> make_block(const MoeSpec& spec, Declarations& out) {
  return std::make_unique<MoeBlock>(spec, out);
}

}  // namespace shardwise
