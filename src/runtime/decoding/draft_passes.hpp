#pragma once

#include <span>
#include <vector>

#include "backend/batch.hpp"
#include "model/draft_spec.hpp"
#include "runtime/decoding/draft_state.hpp"

namespace shardwise {

/// Lists a drafter's passes in a batch that has all of the model's rows.
class DraftPasses {
 public:
  /// A sequence that drafts. Its run in the step has `outputs`.
  struct Member {
    Range outputs;
    int context = 0;  // No pass sees more of its tokens.
  };

  DraftPasses(const DraftSpec& spec, int reported_logits, Batch& batch)
      : spec_(spec), reported_logits_(reported_logits), batch_(batch), out_(batch.drafting) {}

  /// For heads: the pass over the model's own rows. `next_tokens` has the token after each sequence's last row, which
  /// counts only if that row has no output.
  void follow_rows(std::span<const int32_t> next_tokens);

  /// For a draft model: adds a sequence's `tokens`, from `position` on, to the pass in which it catches up. `own` is a
  /// row of that sequence.
  void catch_up(const BatchRow& own, int position, std::span<const int32_t> tokens);

  /// Then the passes that give each member `count` drafts. Returns the first member's slots, which each other's follow.
  DraftSlots draft(std::span<const Member> members, int count);

 private:
  DraftPass& begin_pass();
  DraftRow row_of(const Member& member, int32_t token, int slot, int offset) const;
  void add_run(std::span<const DraftRow> rows, const Member& member);
  void add_output(int row, const Member& member);
  void draft_block(std::span<const Member> members, const DraftSlots& slots);

  /// A pass on the token before draft `draft` of each member.
  void add_next(std::span<const Member> members, const DraftSlots& slots, int draft);

  const DraftSpec& spec_;
  int reported_logits_;
  Batch& batch_;
  Drafting& out_;
};

}  // namespace shardwise
