#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>

#include "../support.hpp"
#include "../values.hpp"
#include "load/sharded_folder.hpp"

namespace shardwise {

inline std::string read_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

inline void write_file(const std::filesystem::path& path, const std::string& text) {
  std::filesystem::remove(path);  // Some file systems flush a file that is overwritten.
  std::ofstream(path, std::ios::binary) << text;
}

inline void save_values(const SaveRequest& request, const ModelSpec& spec, const Values& values, int ranks) {
  save_tensors(request, spec, DType::Float32, ShardPlan(spec, ranks), sources_of(spec, values),
               [](const ReadingNotice&) {});
}

inline Values read_values(const ShardedFolder& folder) {
  Values values;
  for (const auto& [name, size] : canonical_tensors(folder.manifest.spec)) {
    values[name].resize(static_cast<size_t>(size.outputs) * size.inputs);
    folder.tensors.at(name).read(0, 0, dense_rows(values[name].data(), DType::Float32, size.outputs, size.inputs));
  }
  return values;
}

/// A test with a folder of its own.
class InFolder : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder); }

  const std::filesystem::path folder = str_cat(testing::TempDir(), "shardwise-", getpid(), "-", std::random_device{}());
};

}  // namespace shardwise
