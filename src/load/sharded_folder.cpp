#include "load/sharded_folder.hpp"

#include <optional>

#include "core/errors.hpp"

namespace shardwise {
namespace {

/// Each rank's slices, less what an earlier rank holds too, so that every value is stored once.
std::vector<RankFile> plan_files(const ModelSpec& spec, const ShardPlan& plan, const std::string& id) {
  std::vector<RankFile> files;
  std::map<std::string, Slice> latest;
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    RankFile& file = files.emplace_back(RankFile{.path = rank_file_name(rank, plan.ranks(), id)});
    for (auto [name, slice] : slices_of(spec, plan.shard(rank))) {
      const auto before = latest.find(name);
      if (before != latest.end()) {
        const bool has_new_outputs = slice.outputs.end > before->second.outputs.end;
        const auto axis = has_new_outputs ? &Slice::outputs : &Slice::inputs;
        (slice.*axis).begin = std::max((slice.*axis).begin, (before->second.*axis).end);
      }
      if (!slice.empty()) latest[name] = file.slices[name] = slice;
    }
  }
  return files;
}

}  // namespace

ShardedFolder::ShardedFolder(const std::filesystem::path& folder) : manifest(Manifest::read(folder / kManifestName)) {
  CanonicalTensors canonical;
  for (int rank = 0; rank < std::ssize(manifest.ranks); ++rank)
    open_rank_file(folder, manifest, rank, canonical, tensors);
  try {
    tensors = prepare_sources(manifest.spec, std::move(tensors), [](const ReadingNotice&) {});
  } catch (const Error& error) {
    fail(error.kind(), "cannot use ", (folder / kManifestName).string(), ": ", error.what());
  }
}

void save_ranks(const SaveRequest& request, const ModelSpec& spec, DType dtype, const ShardPlan& plan,
                ProcessGroup& process_group, RankReader read) {
  Manifest manifest{.id = process_group.broadcast(random_id()), .spec = spec, .dtype = dtype};
  manifest.ranks = plan_files(spec, plan, manifest.id);
  const std::filesystem::path staging = staging_folder(request.folder, manifest.id);

  struct Written {
    uint64_t bytes;
    uint64_t header_checksum;
  };
  std::vector<Written> written;
  const CanonicalTensors canonical = canonical_tensors(spec);
  const auto write = [&](int rank) {
    if (std::error_code ignored; process_group.spans_hosts() && !std::filesystem::is_directory(staging, ignored)) {
      fail(ErrorKind::Storage, request.folder.string(),
           " is not the folder that rank 0 sees; save to a file system that all hosts share");
    }
    write_rank_file(staging, manifest, canonical, rank,
                    [&](const std::string& tensor, int output, int input, StoredRows out) {
                      process_group.check();
                      read(rank, tensor, output, input, out);
                    });
    written.push_back({manifest.ranks[rank].bytes, manifest.ranks[rank].header_checksum});
  };
  std::optional<FolderUpdate> update;
  try {
    process_group.agree([&] {
      if (process_group.rank() == 0) update.emplace(request.folder, request.companions, manifest.id);
    });
    process_group.agree([&] {
      const Range mine = process_group.local_ranks(plan.ranks());
      for (int rank = mine.begin; rank < mine.end; ++rank) write(rank);
    });
  } catch (...) {
    // Rank 0 may be the one that is gone. Without this rank's next message it cannot commit.
    std::error_code ignored;
    if (process_group.rank() != 0) std::filesystem::remove_all(staging, ignored);
    throw;
  }
  written = process_group.all_gather_values(written);
  for (int rank = 0; rank < plan.ranks(); ++rank) {
    manifest.ranks[rank].bytes = written[rank].bytes;
    manifest.ranks[rank].header_checksum = static_cast<uint32_t>(written[rank].header_checksum);
  }
  process_group.agree([&] {
    if (update) update->commit(manifest);
    update.reset();
  });
}

void save_tensors(const SaveRequest& request, const ModelSpec& spec, DType dtype, const ShardPlan& plan,
                  const SourceTensors& sources, ReadingObserver observer) {
  const SourceTensors prepared = prepare_sources(spec, sources, observer);
  ReadingNotice notice;
  for (const auto& [name, tensor] : canonical_tensors(spec)) notice.total_bytes += tensor.stored_bytes(dtype);
  ProcessGroup alone;
  save_ranks(request, spec, dtype, plan, alone,
             [&](int, const std::string& tensor, int output, int input, StoredRows out) {
               notice.tensors = {tensor};
               observer(notice);
               prepared.at(tensor).read(output, input, out);
               notice.done_bytes += size_of(out.dtype) * out.count * out.width;
             });
  observer({{}, notice.done_bytes, notice.total_bytes});
}

}  // namespace shardwise
