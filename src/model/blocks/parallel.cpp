#include "model/blocks/parallel.hpp"

#include "model/blocks/attention.hpp"
#include "model/blocks/mlp.hpp"

namespace shardwise {
namespace {

/// The output matrix has attention's inputs and then the MLP's, and each leaf runs through both.
class ParallelBlock final : public Block {
 public:
  ParallelBlock(const ParallelSpec& spec, Declarations& out)
      : heads_(spec.attention, out), columns_(spec.mlp, out), inner_(out.inner({&heads_.split(), &columns_.split()})) {
    const Assembly matrix = heads_.output_matrix(out);
    const Assembly down = columns_.down_matrix(out);
    edges_ = {.norm = out.block_norm("attention_norm"),
              .biases = {out.bias(matrix, spec.attention.out_bias), out.bias(down, spec.mlp.bias)}};
    if (!spec.shares_norm) mlp_norm_ = out.block_norm("mlp_norm");
    output_.declare(out, heads_.split(), matrix, columns_.split(), down);
  }

  BlockOutput forward(const StepContext& step) const override {
    const Rows inner = step.scratch(inner_);
    heads_.forward(step, inner.columns(heads_.split().lead, heads_.split().width));
    if (mlp_norm_) step.collective.normalize(step.update(*mlp_norm_));
    columns_.forward(step, step.normed, inner.columns(heads_.split().held, columns_.split().held));
    return output_.forward(step, inner);
  }

 private:
  AttentionHeads heads_;
  MlpColumns columns_;
  Scratch inner_;
  std::optional<Norm> mlp_norm_;
  JointOutput output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ParallelSpec& spec, Declarations& out) {
  return std::make_unique<ParallelBlock>(spec, out);
}

}  // namespace shardwise
