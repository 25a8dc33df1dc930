#include "model/blocks/scan.hpp"

#include <cmath>

#include "model/products.hpp"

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
             .decays_by_channel = spec.gate_rank > 0,
             .sigmoid_gate = spec.sigmoid_gate,
             .min_step = spec.min_step,
             .max_step = spec.max_step > 0 ? spec.max_step : INFINITY};
    const Split split =
        out.split_heads("scan_out", spec.out_format, spec.heads, spec.value_dim, scan_.normed_together());
    scan_.heads = split.own;
    if (split.own.size() > 0) scan_.key_heads = {split.own.begin / scan_.group, ceil_div(split.own.end, scan_.group)};
    if (scan_.is_delta()) scan_.query_scale = 1 / std::sqrt(static_cast<float>(spec.key_dim));
    scan_.state.logged = out.logged_tokens();
    scan_.state = out.recurrent_state(scan_.slot_bytes(out.activations), split.own.size(), spec.heads);
    out.scan(scan_);
    declare_projection(out);
    declare_parameters(out, split);
    output_.declare(out, split, split.output_matrix(out.name("scan_out"), out.spec.hidden), spec.bias, edges_);
  }

  BlockOutput forward(const StepContext& step) const override {
    if (scan_.heads.size() > 0) {
      in_.forward(step, step.normed, step.scratch(projected_));
      if (spec_.gate_rank > 0) project_gates(step);
      step.backend.scan(step, scan_, step.scratch(projected_), output_.inputs(step));
    }
    return output_.forward(step);
  }

 private:
  Selection keys(int to) const { return select_heads(spec_.key_heads, scan_.key_heads, spec_.key_dim, to); }
  Selection values(int to) const { return select_heads(spec_.heads, scan_.heads, spec_.value_dim, to); }
  Selection heads(int to = 0) const { return select_range(spec_.heads, scan_.heads, to); }

  Selection steps(int to = 0) const {
    return scan_.decays_by_channel ? select_heads(spec_.heads, scan_.heads, spec_.key_dim, to) : heads(to);
  }

  /// The rank's queries, keys and values, of the modules whose names start with `prefix`.
  std::vector<Piece> convolved(const std::string& prefix) const {
    return {{prefix + "query", keys(0)},
            {prefix + "key", keys(scan_.key_column(0))},
            {prefix + "value", values(scan_.value_column(0))}};
  }

  void declare_projection(Declarations& out) {
    const auto format = [&](const std::string& module) { return out.format(module, spec_.in_format); };
    const auto add = [&](const std::string& module, const Selection& rows, MatrixFormat own) {
      in_.add(out.name(module), rows, own, spec_.bias);
    };
    for (const Piece& piece : convolved("scan_")) add(piece.module, piece.outputs, format(piece.module));
    if (spec_.gate_rank > 0) return declare_low_rank_gates(out);
    add("scan_gate", values(scan_.gate_column(0)), format("scan_gate"));
    // Steps and strengths share a tile of rows.
    const bool are_alike = !scan_.is_delta() || format("scan_step") == format("scan_strength");
    const MatrixFormat by_head = are_alike ? format("scan_step") : MatrixFormat{};
    add("scan_step", heads(scan_.step_column(0)), by_head);
    if (scan_.is_delta()) add("scan_strength", heads(scan_.strength_column(0)), by_head);
    const int outputs = padded(scan_.strength_column(scan_.heads.size()));
    in_.declare(out, outputs, out.spec.hidden);
    projected_ = out.scratch(outputs);
  }

  /// The strengths are followed by the narrow inputs of the gate and of the steps.
  void declare_low_rank_gates(Declarations& out) {
    const auto add = [&](Projection& projection, const char* module, const Selection& rows) {
      projection.add(out.name(module), rows, out.format(module, spec_.in_format), false);
    };
    const int rank = spec_.gate_rank;
    const int strengths = padded(scan_.heads.size());
    in_.declare(out, scan_.gate_column(0), out.spec.hidden);
    add(narrow_, "scan_strength", heads());
    add(narrow_, "scan_gate_down", select_all(rank, strengths));
    add(narrow_, "scan_step_down", select_all(rank, strengths + padded(rank)));
    narrow_.declare(out, strengths + 2 * padded(rank), out.spec.hidden);
    add(gate_up_, "scan_gate", values(0));
    gate_up_.declare(out, scan_.step_column(0) - scan_.gate_column(0), rank);
    add(step_up_, "scan_step", steps());
    step_up_.declare(out, scan_.strength_column(0) - scan_.step_column(0), rank);
    projected_ = out.scratch(scan_.strength_column(0) + strengths + 2 * padded(rank));
  }

  void project_gates(const StepContext& step) const {
    const Rows projected = step.scratch(projected_);
    const auto from = [&](int column) { return projected.columns(column, projected.width - column); };
    const int rank = padded(spec_.gate_rank);
    narrow_.forward(step, step.normed, from(scan_.strength_column(0)));
    gate_up_.forward(step, projected.columns(projected.width - 2 * rank, rank), from(scan_.gate_column(0)));
    step_up_.forward(step, from(projected.width - rank), from(scan_.step_column(0)));
  }

  void declare_parameters(Declarations& out, const Split& split) {
    scan_.convolution =
        out.convolution(scan_.gate_column(0), convolved(out.name("conv_")), spec_.taps, spec_.conv_bias);
    scan_.log_rates = out.parameter("scan_decay", heads());
    scan_.step_biases = out.parameter({.outputs = scan_.heads.size() * scan_.steps_each(),
                                       .inputs = 1,
                                       .pieces = {{out.name("scan_step_bias"), steps(), all_inputs(1)}}});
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
  Projection in_;
  Projection narrow_;
  Projection gate_up_;
  Projection step_up_;
  Scratch projected_;
  MixerOutput output_;
};

}  // namespace

std::unique_ptr<Block> make_block(const ScanSpec& spec, Declarations& out) {
  return std::make_unique<ScanBlock>(spec, out);
}

}  // namespace shardwise
