#include "model/weight_placement.hpp"

#include <algorithm>
#include <functional>
#include <map>

namespace shardwise {
namespace {

/// Weights that move together.
struct WeightUnit {
  std::vector<DeclaredWeight*> weights;
  size_t bytes = 0;

  void add(DeclaredWeight& weight) {
    weights.push_back(&weight);
    bytes += weight.bytes();
  }
  void move(bool to_host) const {
    for (DeclaredWeight* weight : weights) weight->on_host = to_host;
  }
};

/// Units of one role and size, in the order of a step. Of a role the largest come first, since each product on the
/// host costs a handover.
std::vector<std::vector<WeightUnit>> units_by_kind(Requirements& needed) {
  std::map<int, WeightUnit> units;
  for (DeclaredWeight& weight : needed.weights) {
    if (weight.role != WeightRole::Resident && weight.bytes() > 0) units[weight.partner].add(weight);
  }
  std::map<WeightRole, std::map<size_t, std::vector<WeightUnit>, std::greater<>>> sorted;
  for (const auto& [number, unit] : units) sorted[unit.weights.front()->role][unit.bytes].push_back(unit);
  std::vector<std::vector<WeightUnit>> kinds;
  for (const auto& [role, sizes] : sorted) {
    for (const auto& [bytes, alike] : sizes) kinds.push_back(alike);
  }
  return kinds;
}

/// Single matrices with their scales, those that are read most and then the largest first.
std::vector<WeightUnit> offloaded_matrices(Requirements& needed) {
  std::vector<WeightUnit> matrices;
  for (DeclaredWeight& weight : needed.weights) {
    if (!weight.on_host || weight.partner < 0 || weight.role == WeightRole::TokenTable) continue;
    if (weight.kind == DeclaredWeight::Kind::Matrix) matrices.emplace_back();
    matrices.back().add(weight);
  }
  std::ranges::stable_sort(matrices, std::greater{},
                           [](const WeightUnit& unit) { return std::pair(unit.weights.front()->role, unit.bytes); });
  return matrices;
}

}  // namespace

// Units of a kind leave at even intervals, so that a prompt's copies always have products to hide under. The last is
// among them, since most rows skip a model's last block.
void place_weights(Requirements& needed, size_t device_bytes) {
  size_t held = needed.device_bytes();
  for (const std::vector<WeightUnit>& kind : units_by_kind(needed)) {
    if (held <= device_bytes) break;
    const size_t count = std::min(kind.size(), ceil_div(held - device_bytes, kind.front().bytes));
    for (size_t taken = 1; taken <= count; ++taken) kind[taken * kind.size() / count - 1].move(true);
    held -= count * kind.front().bytes;
  }
  for (const WeightUnit& matrix : offloaded_matrices(needed)) {
    if (held + matrix.bytes > device_bytes) continue;
    matrix.move(false);
    held += matrix.bytes;
  }
}

std::vector<PlacedWeights> summarize_placement(const Requirements& needed) {
  std::map<WeightRole, PlacedWeights> by_role;
  for (const DeclaredWeight& weight : needed.weights) {
    const WeightRole role = weight.kind == DeclaredWeight::Kind::Table ? WeightRole::TokenTable : weight.role;
    if (weight.bytes() == 0) continue;
    PlacedWeights& placed = by_role.try_emplace(role, PlacedWeights{role}).first->second;
    (weight.on_host ? placed.on_host : placed.on_device) += weight.bytes();
    (weight.on_host ? placed.read_on_host : placed.read_on_device) +=
        weight.read_share * static_cast<double>(weight.bytes());
  }
  std::vector<PlacedWeights> all;
  all.reserve(by_role.size());
  for (const auto& [role, placed] : by_role) all.push_back(placed);
  return all;
}

}  // namespace shardwise
