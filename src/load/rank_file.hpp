#pragma once

// One rank's safetensors file in a pre-sharded folder.

#include <filesystem>

#include "load/manifest.hpp"
#include "load/source.hpp"

namespace shardwise {

/// Fills `out` from a canonical tensor's elements at and after (`output`, `input`).
using SliceReader = FunctionRef<void(const std::string& tensor, int output, int input, StoredRows out)>;

/// Writes the file of `manifest.ranks[rank]` into `folder`, through to the disk, and notes its size and checksum.
void write_rank_file(const std::filesystem::path& folder, Manifest& manifest, const CanonicalTensors& canonical,
                     int rank, SliceReader read);

/// Checks the file's header against the manifest, and adds its slices to `tensors`. Their data is checked
/// whenever it is read. An empty `canonical` is filled once the header confirms the spec, whose sizes decide that cost.
void open_rank_file(const std::filesystem::path& folder, const Manifest& manifest, int rank,
                    CanonicalTensors& canonical, SourceTensors& tensors);

}  // namespace shardwise
