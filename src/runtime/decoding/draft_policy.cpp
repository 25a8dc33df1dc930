#include "runtime/decoding/draft_policy.hpp"

#include <algorithm>
#include <cmath>

namespace shardwise {

/// One more draft for a candidate.
struct DraftPolicy::Offer {
  float chance;
  int candidate;
  int draft;
  double own_cost;  // That does not depend on the other offers.
};

struct DraftPolicy::Plan {
  double rate = 0;    // Tokens for each unit of cost.
  int longest = 0;    // It takes no later draft of any candidate,
  size_t offers = 0;  // and none but from the first so many offers.
};

// Ranks share the reading and the arithmetic, but each waits as long as a lone one.
DraftPolicy::DraftPolicy(const Work& model, const DraftWork& drafter, int block_rows, const CostRates& rates, int ranks)
    : model_(model), drafter_(drafter), block_rows_(block_rows), rates_(rates) {
  for (float* wait : {&rates_.block, &rates_.checking, &rates_.host_wait}) *wait *= static_cast<float>(ranks);
}

double DraftPolicy::row_cost(const Work& work) const {
  return work.weights * std::lerp(rates_.weight_row, rates_.quantized_row, work.quantized_share);
}

/// Of reading the weights that `read_rows` need, and of multiplying `rows` with theirs.
double DraftPolicy::product_cost(const Work& work, double read_rows, double rows) const {
  const double experts =
      work.expert_bytes > 0 ? work.expert_bytes * (1 - std::pow(1 - work.expert_share, read_rows)) : 0;
  const double reading = work.bytes + experts;
  const double arithmetic = rows * row_cost(work);
  if (rates_.overlap == 1) return reading + arithmetic;
  return std::pow(std::pow(reading, rates_.overlap) + std::pow(arithmetic, rates_.overlap), 1 / rates_.overlap);
}

double DraftPolicy::pass_cost(const Work& work, double rows) const {
  const double second_row = rows > 1 ? rates_.second_row * work.quantized_share * work.bytes : 0;
  return product_cost(work, rows, rows) + second_row + 1.0 * rates_.block * work.blocks;
}

double DraftPolicy::drafting_cost(int sequences, int passes) const {
  return passes * pass_cost(drafter_.each, sequences) + pass_cost(drafter_.block, 1.0 * sequences * block_rows_);
}

DraftPolicy::Plan DraftPolicy::best_plan(std::span<const Offer> offers, int longest, const Load& load) const {
  double fixed = model_.cache_bytes * static_cast<double>(load.context) + 1.0 * rates_.checking * model_.blocks +
                 (load.waits_for_host ? rates_.host_wait : 0);
  double tokens = load.rows;
  int drafts = 0;
  int sequences = 0;
  int passes = 0;
  Plan best;
  for (size_t index = 0; index < offers.size() && drafts < load.spare_rows; ++index) {
    const Offer& offer = offers[index];
    if (offer.draft >= longest) continue;
    tokens += offer.chance;
    fixed += offer.own_cost;
    sequences += offer.draft == 0 ? 1 : 0;
    passes = std::max(passes, offer.draft + 1);
    const double rate = tokens / (fixed + pass_cost(model_, load.rows + ++drafts) + drafting_cost(sequences, passes));
    if (rate > best.rate) best = {rate, longest, index + 1};
  }
  return best;
}

std::vector<int> DraftPolicy::choose(std::span<const DraftCandidate> candidates, const Load& load) const {
  constexpr double kLeastGain = 1.02;  // The costs are rough, so a smaller gain could be a loss.
  constexpr double kLeastChance = 0.04;
  const double plain_rate =
      load.rows / (pass_cost(model_, load.rows) + model_.cache_bytes * static_cast<double>(load.context));
  const double next_row = product_cost(model_, load.rows, load.rows + 1) - product_cost(model_, load.rows, load.rows);
  std::vector<Offer> offers;
  for (int index = 0; index < std::ssize(candidates); ++index) {
    const DraftCandidate& candidate = candidates[index];
    const double cache = rates_.cache_row * model_.cache_bytes * candidate.context;
    const double least = std::max(kLeastChance, plain_rate * (next_row + cache));
    for (int draft = 0; draft < candidate.most && candidate.chances[draft] > least; ++draft) {
      offers.push_back({candidate.chances[draft], index, draft,
                        cache + (draft == 0 ? candidate.catching_up * row_cost(drafter_.each) : 0)});
    }
  }
  std::ranges::stable_sort(offers, std::greater{}, &Offer::chance);

  // A pass of the drafter serves all sequences, so a few limits on their number are tried.
  Plan best{.rate = kLeastGain * plain_rate};
  for (const int longest : {1, 2, 3, 5, 7, 11, kMaxDrafts}) {
    if (drafter_.each.blocks == 0 && longest < kMaxDrafts) continue;
    if (const Plan plan = best_plan(offers, longest, load); plan.rate > best.rate) best = plan;
  }
  std::vector<int> lengths(candidates.size());
  for (const Offer& offer : std::span(offers).first(best.offers))
    lengths[offer.candidate] += offer.draft < best.longest ? 1 : 0;
  return lengths;
}

}  // namespace shardwise
