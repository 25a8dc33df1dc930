#include "model/streams.hpp"

namespace shardwise {

Streams::Streams(Declarations& out)
    : spec_(out.spec.streams),
      branch_(out.scratch(DType::Float32, out.hidden, 1, Arena::Kept)),
      weights_(out.scratch(DType::Float32, padded((1 + spec_.count) * spec_.count), 1, Arena::Kept)) {
  for (Scratch& buffer : buffers_) buffer = out.scratch(DType::Float32, spec_.count * out.hidden, 1, Arena::Kept);
}

Rows Streams::reduce(const StepContext& step, const BlockOutput& output, ResidualUpdate update) const {
  const bool is_plain = output.scales == nullptr && update.biases[0] == nullptr && update.branch_scale == 1;
  if (step.collective.ranks() == 1 && is_plain) return output.partials.first;
  update.residual = step.residual;
  update.normed = step.scratch(branch_);
  update.norm = {};
  update.starts_residual = true;
  step.collective.all_reduce_add_norm(output.partials, update);
  return update.normed;
}

void Streams::enter(const BlockStack& blocks, size_t index, StepContext& step, StreamWrite& pending) const {
  pending.streams = spec_.count;
  pending.to = step.streams = at(index, step.workspace, step.row_count);
  const StreamMixer* mixer = blocks.mixer(index);
  const Rows weights = mixer != nullptr && index < blocks.size() ? step.scratch(weights_) : Rows{};
  mixer != nullptr ? mixer->forward(step, pending, blocks.input_norm(index), weights)
                   : step.backend.write_streams(pending);
  pending = {
      .from = step.streams, .weights = weights, .mixes = !weights.empty() && spec_.mixing == StreamMixing::Sinkhorn};
}

void Streams::run(const BlockStack& blocks, size_t index, const StepContext& step, StreamWrite& pending) const {
  const BlockOutput output = blocks.block(index).forward(step);
  if (blocks.mixer(index) != nullptr) pending.branch = reduce(step, output, blocks.update_after(index, step, output));
}

}  // namespace shardwise
