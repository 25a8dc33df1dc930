#pragma once

// Why a model does not fit, and what would.

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/footprint.hpp"

namespace shardwise {

/// Nothing if the model fits `memories`, of which there is one a rank.
std::optional<std::string> explain_misfit(const ModelSpec& spec, const Setup& setup,
                                          const std::vector<FreeMemory>& memories);

/// The same for what these GPU ranks keep in the memory of this host, of which the caller will have `released` some.
std::optional<std::string> explain_host_misfit(std::span<const RankPlan> ranks, size_t released = 0);

}  // namespace shardwise
