#pragma once

#include <span>
#include <vector>

#include "backend/cost_rates.hpp"
#include "model/declarations.hpp"
#include "runtime/decoding/chances.hpp"

namespace shardwise {

/// A sequence that could have drafts.
struct DraftCandidate {
  Chances chances{};
  int most = 0;
  int context = 0;
  float catching_up = 0;  // Rows that a draft model must run first, shared over the steps that gain by it.
};

/// Chooses the draft lengths that give the most tokens for a step's cost.
///
/// Costs come from the model's shape and the device's CostRates, and never from a clock. So all processes choose alike,
/// and the same requests take the same steps in every run.
class DraftPolicy {
 public:
  /// The work is that of a lone rank. `block_rows` is 0 unless the drafter runs a block.
  DraftPolicy(const Work& model, const DraftWork& drafter, int block_rows, const CostRates& rates, int ranks);

  struct Load {
    int rows = 0;                 // Of the step without drafts. Each counts as a token gained.
    int spare_rows = 0;           // That drafts may take.
    int64_t context = 0;          // Of all decoding sequences together.
    bool waits_for_host = false;  // If there are drafts.
  };

  /// A length for each candidate.
  std::vector<int> choose(std::span<const DraftCandidate> candidates, const Load& load) const;

 private:
  struct Offer;
  struct Plan;

  double product_cost(const Work& work, double read_rows, double rows) const;
  double pass_cost(const Work& work, double rows) const;
  double row_cost(const Work& work) const;
  double drafting_cost(int sequences, int passes) const;
  Plan best_plan(std::span<const Offer> offers, int longest, const Load& load) const;

  Work model_;
  DraftWork drafter_;
  int block_rows_;
  CostRates rates_;
};

}  // namespace shardwise
