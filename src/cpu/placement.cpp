#include "cpu/placement.hpp"

#include <sched.h>

#include <algorithm>
#include <fstream>

#include "core/arithmetic.hpp"
#include "core/errors.hpp"

namespace shardwise::cpu {
namespace {

/// The kernel's lists, such as "0-3,8".
std::vector<int> read_list(const std::filesystem::path& file) {
  std::vector<int> numbers;
  std::ifstream in(file);
  for (int first = 0; in >> first; in.ignore()) {
    int last = first;
    if (in.peek() == '-') in.ignore() >> last;
    for (; first <= std::min(last, CPU_SETSIZE - 1); ++first) numbers.push_back(first);
  }
  return numbers;
}

}  // namespace

std::string Site::describe() const {
  std::string text = nodes.size() == 1 ? "NUMA node" : "NUMA nodes";
  for (const int node : nodes) text += str_cat(node == nodes.front() ? " " : ", ", node);
  return text;
}

void Site::enter() const {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  sched_setaffinity(0, sizeof(mask), &mask);
}

std::vector<Site> find_nodes(const std::vector<int>& allowed, const std::filesystem::path& root) {
  const std::filesystem::path folder = root / "sys/devices/system/node";
  std::vector<Site> nodes;
  for (const int node : read_list(folder / "online")) {
    Site site{{node}, {}};
    std::ranges::set_intersection(read_list(folder / str_cat("node", node) / "cpulist"), allowed,
                                  std::back_inserter(site.cpus));
    if (!site.cpus.empty()) nodes.push_back(std::move(site));
  }
  return nodes;
}

std::vector<Site> place_ranks(const std::vector<Site>& nodes, int ranks, int threads_each) {
  const auto count = static_cast<int>(nodes.size());
  if (count < 2 || ranks < 2 || (ranks % count != 0 && count % ranks != 0)) return {};
  std::vector<Site> sites(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    Site& site = sites[rank];
    const Range mine = even_part(count, ranks, rank);
    for (int index = mine.begin; index < std::max(mine.end, mine.begin + 1); ++index) {
      site.nodes.push_back(nodes[index].nodes.front());
      site.cpus.insert(site.cpus.end(), nodes[index].cpus.begin(), nodes[index].cpus.end());
    }
    // A node that is mostly out of bounds would hold all ranks up.
    if (std::ssize(site.cpus) < int64_t{threads_each} * ceil_div(ranks, count)) return {};
  }
  return sites;
}

}  // namespace shardwise::cpu
