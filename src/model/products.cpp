#include "model/products.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {

void Projection::add(std::string module, Selection rows, MatrixFormat format, bool has_bias) {
  if (parts_.empty() || parts_.back().weight.format != format) {
    const int first = rows.runs.empty() ? 0 : std::min(rows.runs.front().to, rows.runs.back().to);
    parts_.push_back({.first = first, .weight = {.format = format}});
  }
  Part& part = parts_.back();
  for (Run& run : rows.runs) run.to -= part.first;
  part.weight.pieces.push_back({std::move(module), std::move(rows)});
  if (has_bias) part.biased.pieces.push_back(part.weight.pieces.back());
}

void Projection::declare(Declarations& out, int outputs, int inputs) {
  for (size_t index = 0; index < parts_.size(); ++index) {
    Part& part = parts_[index];
    Assembly weight = std::move(part.weight);
    Assembly biased = std::move(part.biased);
    weight.outputs = biased.outputs = (index + 1 < parts_.size() ? parts_[index + 1].first : outputs) - part.first;
    weight.inputs = padded(inputs);
    for (Piece& piece : weight.pieces) piece.inputs = all_inputs(inputs, weight.format);
    part.layer = {.weight = out.matrix(weight), .bias = out.bias(biased, !biased.pieces.empty())};
    out.product(part.layer);
    part.adapters = {out, weight, part.layer};
  }
}

void Projection::forward(const StepContext& step, Rows in, Rows out, int first) const {
  for (const Part& part : parts_) {
    Linear layer = part.layer;
    const int skipped = std::clamp(first - part.first, 0, layer.outputs());
    layer.weight = layer.weight.rows(skipped, layer.outputs() - skipped);
    if (layer.bias != nullptr) layer.bias += size_of(in.dtype) * skipped;
    part.adapters.linear(step, in, layer, out.columns(part.first + skipped, layer.outputs()));
  }
}

void JointOutput::declare(Declarations& out, const Split& first, const Assembly& first_matrix, const Split& second,
                          const Assembly& second_matrix) {
  const bool joins = first.format == second.format && !has_group_scales(first.format.codes);
  const Assembly matrix = joins ? side_by_side(first_matrix, second_matrix) : first_matrix;
  first_.weight = out.matrix(matrix);
  first_order_ = joins ? first.order_with(second) : first.order;
  out.product(first_);
  first_adapters_ = {out, matrix};
  if (joins) return;
  out.product(second_.emplace(Linear{.weight = out.matrix(second_matrix)}));
  second_order_ = second.order;
  second_adapters_ = {out, second_matrix};
  branch_scale_ = out.spec.branch_scale;
}

BlockOutput JointOutput::forward(const StepContext& step, Rows inner) const {
  const int width = first_.weight.inputs;
  const BlockOutput first = step.project(inner.columns(0, width), first_, first_order_, first_adapters_);
  if (!second_) return first;
  ResidualUpdate update = step.update({});
  update.branch_scale = branch_scale_;
  step.collective.all_reduce_add_norm(first.partials, update);
  return step.project(inner.columns(width, inner.width - width), *second_, second_order_, second_adapters_);
}

}  // namespace shardwise
