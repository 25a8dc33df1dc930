#pragma once

// Keeps each rank on a NUMA node of its own. Linux then puts the pages that it touches first into that node's memory.

#include <filesystem>
#include <string>
#include <vector>

namespace shardwise::cpu {

/// Some NUMA nodes, with those of their hardware threads that this process may use.
struct Site {
  std::vector<int> nodes;
  std::vector<int> cpus;

  bool operator==(const Site&) const = default;

  /// As in "NUMA nodes 0, 1".
  std::string describe() const;

  /// Confines the calling thread. It is only a matter of speed, so a refusal is ignored.
  void enter() const;
};

/// One for each node that has any of the `allowed` CPUs. `root` holds `sys`.
std::vector<Site> find_nodes(const std::vector<int>& allowed, const std::filesystem::path& root = "/");

/// A site for each rank, or none if the ranks cannot share the nodes evenly.
std::vector<Site> place_ranks(const std::vector<Site>& nodes, int ranks, int threads_each);

}  // namespace shardwise::cpu
