#include "model/blocks/mlp.hpp"

#include <algorithm>

#include "core/errors.hpp"

namespace shardwise {
namespace {

class MlpBlock final : public Block {
 public:
  MlpBlock(const MlpSpec& spec, Declarations& out) : columns_(spec, out), inner_(out.inner({&columns_.split()})) {
    const Assembly matrix = columns_.down_matrix(out);
    edges_ = {.norm = out.block_norm("mlp_norm"),
              .biases = {out.bias(matrix, spec.bias)},
              .output_norm = out.output_norm("down_norm")};
    columns_.declare_down(out, matrix, down_);
    adapters_ = {out, matrix};
  }

  BlockOutput forward(const StepContext& step) const override {
    if (columns_.run_on_host(step, step.normed, down_, adapters_, step.partials())) return {step.partials()};
    columns_.forward(step, step.normed, step.scratch(inner_));
    return step.conclude(step.scratch(inner_), down_, columns_.split().order, adapters_);
  }

  bool starts_with_linear() const override { return true; }

 private:
  MlpColumns columns_;
  Scratch inner_;
  Linear down_;
  AdapterTerm adapters_;
};

}  // namespace

MlpColumns::MlpColumns(const MlpSpec& spec, Declarations& out, const Options& options)
    : options_(options), split_(out.split_columns(role("down"), spec.down_format, spec.width)) {
  if (options_.outer == 0) options_.outer = out.spec.hidden;
  const int experts = options.experts;
  const int outputs_each = (spec.gated ? 2 : 1) * split_.width;
  const MatrixFormat format = out.format(role("up"), spec.up_format);
  if (spec.gated && out.format(role("gate"), spec.up_format) != format) {
    fail(ErrorKind::Checkpoint, out.name(role("gate")), " and ", out.name(role("up")),
         " are quantised in different ways; use a checkpoint that treats them alike");
  }
  const Inputs inputs = all_inputs(options_.outer, format);
  const auto interleaved = [&](int to) {
    return select_groups(spec.width, split_.own, out.gate_group, 2 * out.gate_group, to);
  };
  Assembly up{.inputs = padded(options_.outer), .format = format};
  for (int expert = 0; expert < std::max(experts, 1); ++expert, up.outputs += outputs_each) {
    if (spec.gated) up.pieces.push_back({name(out, expert, "gate"), interleaved(up.outputs), inputs});
    up.pieces.push_back(
        {name(out, expert, "up"),
         spec.gated ? interleaved(up.outputs + out.gate_group) : select_range(spec.width, split_.own, up.outputs),
         inputs});
  }
  up_ = {.weight = out.matrix(up),
         .bias = out.bias(up, spec.bias),
         .activation = spec.activation,
         .gated = spec.gated,
         .gate_limit = spec.gate_limit,
         .up_offset = spec.up_offset,
         .outputs_each = experts > 0 ? outputs_each : 0};
  out.product(up_, options.rows_each);
  adapters_ = {out, up, up_};
}

std::string MlpColumns::role(const char* module) const {
  return std::string(options_.experts > 0 ? "experts." : options_.prefix) + module;
}

std::string MlpColumns::name(const Declarations& out, int expert, const char* module) const {
  return out.name((options_.experts > 0 ? "experts." + std::to_string(expert) + "." : options_.prefix) + module);
}

Assembly MlpColumns::down_matrix(const Declarations& out) const {
  Assembly down{.inputs = split_.held, .format = split_.format};
  for (int expert = 0; expert < std::max(options_.experts, 1); ++expert, down.outputs += padded(options_.outer))
    down.pieces.push_back({name(out, expert, "down"), select_all(options_.outer, down.outputs), split_.inputs});
  return down;
}

void MlpColumns::declare_down(Declarations& out, const Assembly& matrix, Linear& down, int rows_each) const {
  down = {.weight = out.matrix(matrix), .outputs_each = options_.experts > 0 ? padded(options_.outer) : 0};
  out.product(down, rows_each);
  out.mlp(up_, down, options_.rows_each);
}

bool MlpColumns::run_on_host(const StepContext& step, Rows in, const Linear& down, const AdapterTerm& down_adapters,
                             Partials out, FunctionRef<void()> meanwhile) const {
  if (!up_.weight.is_offloaded || !down.weight.is_offloaded) return false;
  if (adapters_.applies(step, in, out.first) || down_adapters.applies(step, in, out.first)) return false;
  MlpProducts job{.in = in, .up = up_, .down = down, .lead = split_.lead, .out = out.first};
  job.up.tiles = down.tiles;
  return step.backend.run_on_host(job, meanwhile);
}

void MlpColumns::forward(const StepContext& step, Rows in, Rows inner, ExpertTiles tiles) const {
  Linear up = up_;
  up.tiles = tiles;
  adapters_.linear(step, in, up, inner.columns(split_.lead, split_.width));
}

std::unique_ptr<Block> make_block(const MlpSpec& spec, Declarations& out) {
  return std::make_unique<MlpBlock>(spec, out);
}

}  // namespace shardwise
