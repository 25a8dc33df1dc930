#pragma once

#include "backend/batch.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// How hidden states lie on the host: [states, rows, width] in float32. The last state has the embedding's width and
/// the others that of all the residual's streams, so some rows end in unused columns.
struct HiddenLayout {
  int states = 0;
  int width = 0;

  HiddenLayout(const ModelSpec& spec, HiddenStates wanted)
      : width(max_of(spec.streams.count * spec.hidden, spec.embedding)) {
    if (wanted != HiddenStates::None) states = 1;
    if (wanted == HiddenStates::All) states += static_cast<int>(spec.layers.size());
  }

  /// The states that a stage with these `layers`, of `all`, records: its layers' inputs, and at the end the last.
  Range recorded_by(Range layers, int all) const {
    const Range inputs = states > 1 ? layers : Range{};
    return {inputs.begin, layers.end == all ? states : inputs.end};
  }

  size_t floats(int rows) const { return static_cast<size_t>(states) * rows * width; }
  size_t offset(int state, int row, int rows) const { return (static_cast<size_t>(state) * rows + row) * width; }
};

}  // namespace shardwise
