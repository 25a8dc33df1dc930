#pragma once

#include <span>

#include "backend/batch.hpp"
#include "cpu/kernels.hpp"

namespace shardwise::cpu {

/// Chooses one output's token as backend/sampling.hpp describes. Overwrites `logits`.
/// `scratch` holds as many floats as `logits`.
Sampled sample_output(const Kernels& kernels, const Step& step, const Output& output, std::span<float> logits,
                      std::span<TopLogit> top_logits, float* scratch);

}  // namespace shardwise::cpu
