#pragma once

#include <cstdint>
#include <string>

#include "backend/batch.hpp"
#include "backend/ops.hpp"

namespace shardwise {

/// One rank's link to the others. Every rank makes the same calls in the same order, and each call takes
/// its place in the queue of the rank's back end. No wait is unbounded.
class Collective {
 public:
  Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  virtual ~Collective() = default;

  virtual int rank() const = 0;

  /// How data travels between the ranks, in words.
  virtual std::string transport() const = 0;

  /// Sizes this rank's buffers for steps up to `size` with `hidden` columns. It does not wait for the
  /// others, but all must have returned before the next step starts.
  virtual void reserve(const StepSize& size, int hidden) = 0;

  /// Finds the buffers of ranks in other processes. Call it once reserve() has succeeded on every rank.
  virtual void connect() = 0;

  /// Where to put the partial sums for the next all_reduce_add_norm.
  virtual Partials partials(int rows) = 0;

  /// Sums every rank's partials in the plan's order and applies `update`. All ranks get the same bits.
  virtual void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) = 0;

  /// Each rank's `logits` start with its own vocabulary columns. Rank 0's receive everyone else's.
  virtual void gather_logits(Rows logits) = 0;

  /// Copies rank 0's `words` to the other ranks: at most as many as the step's partial sums have. It may overwrite
  /// those sums, and the words up to the next multiple of four.
  virtual void broadcast(int32_t* words, int count) = 0;

  /// Throws if a wait failed on the device. Call it once a step has finished.
  virtual void check() const = 0;

  /// Makes every present and future wait fail, on all ranks. Those of a ProcessGroup are ended through the process
  /// group.
  virtual void abort() noexcept = 0;
};

}  // namespace shardwise
