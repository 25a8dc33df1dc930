#pragma once

#include <span>

#include "backend/shortlist.hpp"
#include "cpu/kernels.hpp"

namespace shardwise::cpu {

/// Chooses one output's token as backend/sampling.hpp describes. Overwrites `logits`.
/// `scratch` holds as many floats as `logits`.
Sampled sample_output(const Kernels& kernels, const Step& step, const Output& output, std::span<float> logits,
                      std::span<TopLogit> top_logits, float* scratch);

/// A rank's part of the same choice, from the logits of `first_token` and those after it. Overwrites `logits`.
void write_shortlist(const Kernels& kernels, const Step& step, const Output& output, std::span<float> logits,
                     int32_t first_token, Shortlist& list);

/// `lists` has a row for each rank.
Sampled choose_from_shortlists(const Step& step, const Output& output, Rows lists);

}  // namespace shardwise::cpu
