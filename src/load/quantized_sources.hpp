#pragma once

#include "load/source.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// Gives a quantizer to each tensor that the spec quantises, and checks all as check_sources does. It may read the
/// final norm's weights, and then tells `observer` first.
SourceTensors prepare_sources(const ModelSpec& spec, SourceTensors sources, ReadingObserver observer);

}  // namespace shardwise
