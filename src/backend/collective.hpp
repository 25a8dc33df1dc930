#pragma once

#include <cstdint>

#include "backend/batch.hpp"
#include "backend/collective_plan.hpp"
#include "backend/ops.hpp"
#include "backend/transport_info.hpp"

namespace shardwise {

/// One rank's link to the others of its pipeline stage, which number from 0. Every rank makes the same calls in the
/// same order, and each call takes its place in the queue of the rank's back end. No wait is unbounded.
///
/// A large all-reduce is two-shot: each rank sums and norms only its `owned_rows`, and all gather the normed rows. The
/// residual then stays with its owner for the whole step, so other rows of it hold nothing of use.
class Collective {
 public:
  Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;
  virtual ~Collective() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;

  virtual TransportInfo transport() const = 0;

  /// Sizes this rank's buffers. It does not wait for the others, but all must have returned before the next step.
  virtual void reserve(const CollectiveSize& size) = 0;

  /// Finds the buffers of ranks in other processes. Call it once reserve() has succeeded on every rank.
  virtual void connect() = 0;

  /// Where to put the partial sums for the next all_reduce_add_norm: a row for each term of each token. They may be
  /// narrowed, for an update of as many columns.
  virtual Partials partials(int rows) = 0;

  /// Sums every rank's partials in the plan's order and applies `update`. All ranks get the same normed rows.
  virtual void all_reduce_add_norm(Partials mine, const ResidualUpdate& update) = 0;

  /// A ResidualUpdate with nothing to add: only the norm, of a residual that an all-reduce has left.
  virtual void normalize(const ResidualUpdate& update) = 0;

  /// Gives every rank all rows of such a residual.
  virtual void all_gather_residual(Rows residual) = 0;

  /// Each rank's `logits` start with its own vocabulary columns. Rank 0's receive everyone else's.
  virtual void gather_logits(Rows logits) = 0;

  /// Rank 0's `all` receives the other ranks' `mine`, rank r's from row r * mine.count on. Both are dense rows of
  /// 4-byte words: one for each output, of a multiple of four words up to kMaxGatheredWords.
  virtual void gather(Rows mine, Rows all) = 0;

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
