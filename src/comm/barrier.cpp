#include "comm/barrier.hpp"

#include "core/errors.hpp"

namespace shardwise {

Barrier::Barrier(int ranks, Seconds timeout)
    : ranks_(ranks), timeout_(timeout), arrivals_(std::make_unique<Arrivals[]>(ranks)) {}

void Barrier::arrive_and_wait(int rank) {
  const uint64_t round = ++arrivals_[rank].count;
  total_.add(1);
  while (!total_.wait_for(round * ranks_, timeout_)) {
    for (int other = 0; other < ranks_; ++other) {
      if (arrivals_[other].count < round) fail_timeout(rank, other, timeout_);
    }
  }
  if (aborted_) fail(ErrorKind::State, "rank ", rank, " stopped because another rank failed");
}

void Barrier::abort() noexcept {
  if (!aborted_.exchange(true)) total_.add(uint64_t{1} << 62);
}

void fail_timeout(int rank, int missing, Seconds timeout) {
  fail(ErrorKind::Timeout, "rank ", rank, " waited ", timeout.count(), " s for rank ", missing,
       "; if that rank is only slow, load the model with a larger timeout");
}

}  // namespace shardwise
