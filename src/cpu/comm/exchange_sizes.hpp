#pragma once

#include <cstddef>

#include "backend/collective_plan.hpp"

namespace shardwise::cpu {

/// Which all-reduce a step gets, and the room that a stage's exchanges then need. All ranks work out the same.
class ExchangeSizes {
 public:
  ExchangeSizes(const CollectivePlan& plan, const CollectiveSize& size, bool spans_hosts);

  int hidden() const { return size_.hidden; }
  bool is_two_shot(int tokens) const { return tokens > one_shot_tokens_; }

  /// Logits and broadcasts go in several exchanges, so that they need no more room than an all-reduce.
  int logit_rows_at_once() const;
  size_t broadcast_bytes_at_once() const { return part_bytes(size_.rows); }

  /// As Transport::reserve takes them.
  size_t outbox_bytes(int rank) const;
  size_t inbox_bytes(int rank) const;

 private:
  size_t part_bytes(int tokens) const { return sizeof(float) * tokens * size_.terms * size_.hidden; }
  size_t gathered_bytes(Range columns) const;
  Range vocabulary() const { return {0, plan_->shares.back().vocabulary.end}; }

  const CollectivePlan* plan_;
  CollectiveSize size_;
  int one_shot_tokens_;
};

}  // namespace shardwise::cpu
