#include "model/blocks/scan.hpp"

#include <cmath>

namespace shardwise {
namespace {

/// A rank takes whole heads, and the key heads that those read. Mamba2 norms a group of heads together, so there it
/// takes whole groups, which may be none.
class ScanBlock final : public Block {
 public:
  ScanBlock(const ScanSpec& spec, Declarations& out) : spec_(spec) {
    scan_ = {.rule = spec.rule,
             .group = spec.heads / spec.key_heads,
             .key_stride = padded(spec.key_dim),
             .value_stride = padded(spec.value_dim),
             .min_step = spec.min_step,
             .max_step = spec.max_step > 0 ? spec.max_step : INFINITY};
    const Split split = out.shard.split_heads(spec.heads, spec.value_dim, spec.out_format, scan_.normed_together());
    scan_.heads = split.own;
    if (split.own.size() > 0) scan_.key_heads = {split.own.begin / scan_.group, ceil_div(split.own.end, scan_.group)};
    if (scan_.is_delta()) scan_.query_scale = 1 / std::sqrt(static_cast<float>(spec.key_dim));
    scan_.state = out.recurrent_state(scan_.slot_bytes(out.activations), split.own.size(), spec.heads);
    out.scan(scan_);
    declare_projection(out);
    declare_parameters(out, split);
    output_.declare(out, split, split.output_matrix(out.name("scan_out"), out.spec.hidden, spec.out_format), spec.bias,
                    edges_);
  }

  BlockOutput forward(const StepContext& step) const override {
    if (scan_.heads.size() > 0) {
      step.backend.linear(step.normed, in_, step.scratch(projected_));
      step.backend.scan(step, scan_, step.scratch(projected_), output_.inputs(step));
    }
    return output_.forward(step);
  }

 private:
  Selection keys(int to) const { return select_heads(spec_.key_heads, scan_.key_heads, spec_.key_dim, to); }
  Selection values(int to) const { return select_heads(spec_.heads, scan_.heads, spec_.value_dim, to); }
  Selection heads(int to = 0) const { return select_range(spec_.heads, scan_.heads, to); }

  /// The rank's queries, keys and values, of the tensors whose names start with `prefix`.
  std::vector<Piece> convolved(const std::string& prefix, const Inputs& inputs) const {
    return {{prefix + "query", keys(0), inputs},
            {prefix + "key", keys(scan_.key_column(0)), inputs},
            {prefix + "value", values(scan_.value_column(0)), inputs}};
  }

  void declare_projection(Declarations& out) {
    const Inputs inputs = all_inputs(out.spec.hidden, spec_.in_format);
    Assembly in{.outputs = padded(scan_.strength_column(scan_.heads.size())),
                .inputs = out.hidden,
                .format = spec_.in_format,
                .pieces = convolved(out.name("scan_"), inputs)};
    in.pieces.push_back({out.name("scan_gate"), values(scan_.gate_column(0)), inputs});
    in.pieces.push_back({out.name("scan_step"), heads(scan_.step_column(0)), inputs});
    if (scan_.is_delta()) in.pieces.push_back({out.name("scan_strength"), heads(scan_.strength_column(0)), inputs});
    in_ = {.weight = out.matrix(in), .bias = out.bias(in, spec_.bias)};
    out.product(in_);
    projected_ = out.scratch(in.outputs);
  }

  void declare_parameters(Declarations& out, const Split& split) {
    scan_.convolution =
        out.convolution(scan_.gate_column(0), convolved(out.name("conv_"), {}), spec_.taps, spec_.conv_bias);
    scan_.log_rates = out.parameter("scan_decay", heads());
    scan_.step_biases = out.parameter("scan_step_bias", heads());
    if (scan_.is_delta()) {
      scan_.norm = out.norm("scan_norm", spec_.value_dim);
    } else {
      scan_.skips = out.parameter("scan_skip", heads());
      scan_.norm = out.norm("scan_norm", values(0), split.width, scan_.group * spec_.value_dim);
    }
    scan_.norm.offset = 0;
  }

  const ScanSpec& spec_;
  Scan scan_;
  Linear in_;
  Scratch projected_;
  MixerOutput output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ScanSpec& spec, Declarations& out) {
  return std::make_unique<ScanBlock>(spec, out);
}

}  // namespace shardwise
