#include "model/blocks/parallel.hpp"

#include "model/blocks/attention.hpp"
#include "model/blocks/mlp.hpp"

namespace shardwise {
namespace {

/// The output matrix has attention's inputs and then the MLP's, and each leaf runs through both.
class ParallelBlock final : public Block {
 public:
  ParallelBlock(const ParallelSpec& spec, Declarations& out)
      : heads_(spec.attention, out),
        columns_(spec.mlp, out),
        inner_(out.inner({&heads_.split(), &columns_.split()})),
        order_(heads_.split().order) {
    Assembly matrix = heads_.output_matrix(out);
    Assembly down = columns_.down_matrix(out);
    edges_ = {.norm = out.block_norm("attention_norm"),
              .biases = {out.bias(matrix, spec.attention.out_bias), out.bias(down, spec.mlp.bias)}};
    if (!spec.shares_norm) mlp_norm_ = out.block_norm("mlp_norm");

    const int offset = matrix.inputs;
    for (Run& run : down.pieces.front().inputs.stored.runs) run.to += stored_width(offset, matrix.format);
    matrix.pieces.push_back(down.pieces.front());
    matrix.inputs += down.inputs;
    output_.weight = out.matrix(matrix);
    out.product(output_);
    for (int leaf = 0; leaf < order_.leaf_count; ++leaf) {
      const Range run = columns_.split().order.leaves[leaf].runs[0];
      order_.leaves[leaf].runs[1] = {offset + run.begin, offset + run.end};
    }
  }

  BlockOutput forward(const StepContext& step) const override {
    const Rows inner = step.scratch(inner_);
    heads_.forward(step, inner);
    if (mlp_norm_) step.collective.normalize(step.update(*mlp_norm_));
    columns_.forward(step, step.normed, inner.columns(heads_.split().held, columns_.split().held));
    return step.project(inner, output_, order_);
  }

 private:
  AttentionHeads heads_;
  MlpColumns columns_;
  Scratch inner_;
  SumOrder order_;
  std::optional<Norm> mlp_norm_;
  Linear output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ParallelSpec& spec, Declarations& out) {
  return std::make_unique<ParallelBlock>(spec, out);
}

}  // namespace shardwise
