#pragma once

#include <vector>

#include "model/block.hpp"
#include "model/draft_spec.hpp"

namespace shardwise {

/// The hidden states that draft heads read, side by side. Every rank has all of their rows. Those of a
/// pipeline's earlier stages travel on beside the residual.
class Taps {
 public:
  /// None without a drafter. They are in float32, unless they go to a product as they are.
  Taps(Declarations& out, const DraftSpec* drafter);

  bool has(int state) const;

  /// Keeps the residual as that state, if it is one of them.
  void capture(const StepContext& step, int state) const;

  Rows all(const StepContext& step) const { return step.scratch(kept_).columns(lead_, kept_.width - lead_); }

  /// The width of a stage's message: the residual, and the states if any have to travel.
  int message_width() const { return lead_ > 0 ? kept_.width : hidden_; }

  /// At the end of a stage, puts the residual beside them, if they travel. `sent` gives the rows to pass on.
  void pack(const StepContext& step) const;
  Rows sent(const Workspace& workspace, Rows residual) const;

  /// At the start of one, captures the earlier stages' from its message. That overwrites the residual.
  void unpack(const StepContext& step, Rows received) const;

 private:
  const Shard& shard_;
  std::vector<int> states_;
  int first_layer_;
  int hidden_;
  int lead_ = 0;  // Columns for the residual, if they travel.
  Scratch kept_;
};

}  // namespace shardwise
