#include "model/taps.hpp"

#include <algorithm>

namespace shardwise {

Taps::Taps(Declarations& out, const DraftSpec* drafter)
    : shard_(out.shard),
      states_(drafter != nullptr ? drafter->taps : std::vector<int>()),
      first_layer_(out.shard.layers(out.spec).begin),
      hidden_(out.hidden) {
  Shard last = shard_;
  last.stage = last.stages - 1;
  if (!states_.empty() && std::ranges::min(states_) < last.layers(out.spec).begin) lead_ = hidden_;
  const bool are_inputs =
      drafter != nullptr && drafter->kind != DraftKind::Mtp && drafter->tap_norm == TapNorm::None && lead_ == 0;
  kept_ = out.scratch(are_inputs ? out.activations : DType::Float32, lead_ + static_cast<int>(states_.size()) * hidden_,
                      1, Arena::Kept);
}

bool Taps::has(int state) const { return std::ranges::count(states_, state) > 0; }

void Taps::capture(const StepContext& step, int state) const {
  if (!has(state)) return;
  step.collective.all_gather_residual(step.residual);
  for (int index = 0; index < std::ssize(states_); ++index) {
    if (states_[index] != state) continue;
    step.backend.normalize({.residual = step.residual, .normed = all(step).columns(index * hidden_, hidden_)});
  }
}

void Taps::pack(const StepContext& step) const {
  if (lead_ > 0) step.backend.normalize({.residual = step.residual, .normed = step.scratch(kept_).columns(0, hidden_)});
}

Rows Taps::sent(const Workspace& workspace, Rows residual) const {
  return owned_rows(lead_ > 0 ? workspace.rows(kept_, residual.count) : residual, shard_.ranks, shard_.rank);
}

void Taps::unpack(const StepContext& step, Rows received) const {
  for (int index = 0; index < std::ssize(states_); ++index) {
    if (states_[index] >= first_layer_) continue;
    step.collective.all_reduce_add_norm(step.from_owners(received.columns(lead_ + index * hidden_, hidden_)).partials,
                                        {.residual = step.residual, .normed = step.normed, .starts_residual = true});
    capture(step, states_[index]);
  }
}

}  // namespace shardwise
