#include "model/blocks/layer_input.hpp"

#include <cmath>
#include <numbers>

namespace shardwise {
namespace {

/// A rank takes groups of columns of the table and the gate. It holds the small projection whole, since that is normed.
class LayerInputBlock final : public Block {
 public:
  LayerInputBlock(const LayerInputSpec& spec, Declarations& out)
      : split_(out.split_columns("layer_out", spec.out_format, spec.width)),
        of_table_(out.shard.split_columns(spec.width, out.spec.token_format)) {
    const int hidden = out.spec.hidden;
    const auto rows_of = [&](const char* module, int outputs, const Selection& rows) {
      const MatrixFormat format = out.format(module, spec.in_format);
      return Assembly{.outputs = outputs,
                      .inputs = out.hidden,
                      .format = format,
                      .pieces = {{out.name(module), rows, all_inputs(hidden, format)}}};
    };
    // As wide as the blocks of a quantised table reach.
    const Assembly projection = rows_of("layer_projection", round_up(spec.width, kBlockInputs), select_all(spec.width));
    projection_.weight = out.matrix(projection);
    out.product(projection_);
    projection_adapters_ = {out, projection, projection_};
    norm_ = out.norm("layer_projection_norm", spec.width, true);
    norm_.epsilon *= static_cast<float>(hidden);  // In place of dividing the projection by the root of that.
    const int tokens = out.spec.vocabulary;
    tables_ = {.tokens = {out.token_table(of_table_.output_matrix(out.name("layer_tokens"), tokens)), {0, tokens}},
               .token_scale = std::sqrt(static_cast<float>(spec.width))};
    const Assembly gate = rows_of("layer_gate", split_.width, select_range(spec.width, split_.own));
    gate_ = {.weight = out.matrix(gate), .activation = spec.activation};
    out.product(gate_);
    gate_adapters_ = {out, gate, gate_};
    const Assembly output = split_.output_matrix(out.name("layer_out"), hidden);
    output_.weight = out.matrix(output);
    out.product(output_);
    output_adapters_ = {out, output};
    edges_.output_norm = out.output_norm("layer_out_norm");
    projected_ = out.scratch(DType::Float32, projection_.weight.outputs);
    summed_ = out.scratch(projection_.weight.outputs);
    inner_ = out.inner({&split_});
  }

  BlockOutput forward(const StepContext& step) const override {
    const Rows inner = step.scratch(inner_);
    if (split_.width > 0) gate_inputs(step, inner.columns(split_.lead, split_.width));
    return step.project(inner, output_, split_.order, output_adapters_);
  }

 private:
  void gate_inputs(const StepContext& step, Rows out) const {
    Backend& backend = step.backend;
    const Rows projected = step.scratch(projected_);
    const Rows summed = step.scratch(summed_);
    const int width = padded(norm_.width);
    projection_adapters_.linear(step, step.embedded, projection_, projected);
    backend.normalize({.residual = projected.columns(0, width), .normed = summed.columns(0, width), .norm = norm_});
    backend.embed(step, tables_, projected.columns(of_table_.own.begin - of_table_.lead, of_table_.held),
                  summed.columns(0, of_table_.held));
    gate_adapters_.linear(step, step.normed, gate_, out);
    backend.gate({.scale = 1 / std::numbers::sqrt2_v<float>}, summed.columns(of_table_.lead, out.width), out);
  }

  Split split_;
  Split of_table_;
  Linear projection_;
  Norm norm_;
  Tables tables_;
  Linear gate_;
  Linear output_;
  AdapterTerm projection_adapters_;
  AdapterTerm gate_adapters_;
  AdapterTerm output_adapters_;
  Scratch projected_;
  Scratch summed_;
  Scratch inner_;
};

}  // namespace

std::unique_ptr<Block> make_block(const LayerInputSpec& spec, Declarations& out) {
  return std::make_unique<LayerInputBlock>(spec, out);
}

}  // namespace shardwise
