#pragma once

#include <memory>
#include <span>
#include <vector>

#include "model/draft_spec.hpp"
#include "runtime/decoding/draft_policy.hpp"
#include "runtime/planned_step.hpp"

namespace shardwise {

/// The scheduler's side of speculation: which drafts a step checks, and which it makes.
///
/// Drafts take only the rows and pages that a step has to spare. A drafter's stay on the device, so the next step can
/// be planned while they are made. Lookup needs the tokens on the host, and so does a sequence whose rules depend on
/// them.
class Speculator {
 public:
  /// The options must outlive it.
  Speculator(const ModelSpec& model, const Speculation& options, const DraftPolicy& policy);

  /// The most positions that a sequence needs in a step: for the run in flight, its own, and the drafter's.
  static constexpr int kReach = 3 * kMaxDecodeRun;

  /// Whether the next step can only be planned once the host has the results of the one in flight.
  bool needs_results(std::span<const std::shared_ptr<Sequence>> running) const;

  struct Room {
    int rows = 0;
    int bulky_outputs = 0;
  };

  /// Adds drafts to the turns of the sequences that decode, and reserves their pages.
  void choose(std::span<Turn> turns, Room room, CacheManager& cache);

  /// Adds the drafter's passes to a step that has the turns' rows.
  void add_passes(std::span<const Turn> turns, PlannedStep& step) const;

  /// Gives a finished step's drafts to their sequences, after its outputs.
  void commit(const PlannedStep& step, const StepResult& result) const;

 private:
  int fixed_drafts(const Sequence& sequence) const;
  int longest_draft(const Sequence& sequence) const;
  int most_checked(const Sequence& sequence) const;
  int lag(const Sequence& sequence) const;
  DraftCandidate drafter_candidate(const Turn& turn) const;
  std::vector<int> lengths_for(std::span<Turn* const> turns, std::span<const DraftCandidate> candidates,
                               const DraftPolicy::Load& load) const;
  void look_up(std::span<Turn* const> turns, DraftPolicy::Load load) const;
  void order_drafts(std::span<Turn* const> turns, const DraftPolicy::Load& load, CacheManager& cache) const;
  bool expects_lookup(std::span<const std::shared_ptr<Sequence>> running) const;

  const Speculation& options_;
  DraftPolicy policy_;
  int most_drafts_;
  DraftPolicy::Load load_;  // Of the last step.
};

}  // namespace shardwise
