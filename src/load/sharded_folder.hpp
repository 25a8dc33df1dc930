#pragma once

// Reads and writes our pre-sharded format, which docs/checkpoints.md describes.

#include <filesystem>

#include "dist/process_group.hpp"
#include "load/folder_update.hpp"
#include "load/rank_file.hpp"
#include "model/shard_plan.hpp"

namespace shardwise {

struct ShardedFolder {
  /// Reads the manifest and every rank file's header, and throws unless they describe one whole model.
  explicit ShardedFolder(const std::filesystem::path& folder);

  Manifest manifest;
  SourceTensors tensors;
};

struct SaveRequest {
  std::filesystem::path folder;
  Companions companions;
};

/// As SliceReader, for a slice that `rank` holds.
using RankReader = FunctionRef<void(int rank, const std::string& tensor, int output, int input, StoredRows out)>;

/// Every process writes the files of its own ranks. If any fails, all throw and nothing has changed.
void save_ranks(const SaveRequest& request, const ModelSpec& spec, DType dtype, const ShardPlan& plan,
                ProcessGroup& process_group, RankReader read);

/// Saves straight from tensors, in a few megabytes of memory. `observer` may throw to give up.
void save_tensors(const SaveRequest& request, const ModelSpec& spec, DType dtype, const ShardPlan& plan,
                  const SourceTensors& sources, ReadingObserver observer);

}  // namespace shardwise
