#pragma once

// What is checked before a model takes any memory. Every process of a model calls these, and all get the same
// answer.

#include <vector>

#include "load/canonical.hpp"
#include "runtime/footprint.hpp"
#include "runtime/options.hpp"

namespace shardwise {

/// Throws unless all processes load the same model in the same way. The sources must have been checked.
void require_same_model(const ModelSpec& spec, const SourceTensors& sources, const EngineOptions& options);

/// Likewise for the tensors of an update.
void require_same_update(ProcessGroup& process_group, const CanonicalTensors& tensors, const SourceTensors& sources);

/// The device of every rank of the model. Under a cap each rank's share counts as a device of its own, and `held` is
/// what this process's ranks have taken of theirs.
std::vector<FreeMemory> gather_free_memory(const EngineOptions& options, const std::vector<MemoryUse>& held = {});

/// What a cap leaves for the allocations of a rank of this process.
std::optional<size_t> memory_limit(const EngineOptions& options, int index);

/// For one sequence of `length` tokens.
Setup setup_of(const EngineOptions& options, int length);

/// Throws, saying what would fit, unless the model can run one short sequence. Returns the memory that it found.
std::vector<FreeMemory> require_fit(const ModelSpec& spec, const EngineOptions& options);

}  // namespace shardwise
