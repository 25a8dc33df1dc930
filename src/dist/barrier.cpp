#include "dist/barrier.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {
namespace {

constexpr uint64_t kAborted = uint64_t{1} << 62;  // Added to the total, which ends every wait.
constexpr Seconds kBetweenLooks{0.1};

}  // namespace

Barrier::Barrier(int ranks, Seconds timeout, int first_rank)
    : ranks_(ranks),
      timeout_(timeout),
      first_rank_(first_rank),
      own_state_(std::make_unique<State>()),
      own_arrivals_(std::make_unique<Arrivals[]>(ranks)),
      state_(own_state_.get()),
      arrivals_(own_arrivals_.get()) {}

Barrier::Barrier(int ranks, Seconds timeout, int first_rank, std::byte* shared, Watch watch)
    : ranks_(ranks),
      timeout_(timeout),
      first_rank_(first_rank),
      watch_(std::move(watch)),
      state_(reinterpret_cast<State*>(shared)),
      arrivals_(reinterpret_cast<Arrivals*>(shared + sizeof(State))) {}

size_t Barrier::bytes_for(int ranks) { return sizeof(State) + sizeof(Arrivals) * ranks; }

// A process can be frozen or killed between any two writes. So the counts say who has arrived, and the total only ends
// the wait early.
void Barrier::arrive_and_wait(int rank) {
  throw_if_aborted();
  const uint64_t round = ++arrivals_[rank].count;
  state_->total.add(1);

  const Seconds slice = std::min(timeout_, kBetweenLooks);
  for (Seconds waited = slice; !state_->total.wait_for(round * ranks_, slice); waited += slice) {
    if (have_all_arrived(round)) return;
    const std::optional<Error> found = look_for_failure(rank, round, waited);
    if (!found) continue;
    abort(found->kind(), found->what());
    if (!state_->total.wait_for(kAborted, kBetweenLooks)) throw Error(*found);  // Another rank stopped inside abort().
  }
  if (state_->total.value() >= kAborted && !have_all_arrived(round)) throw_if_aborted();
}

bool Barrier::have_all_arrived(uint64_t round) const {
  return std::all_of(arrivals_, arrivals_ + ranks_, [&](const Arrivals& other) { return other.count >= round; });
}

std::optional<Error> Barrier::look_for_failure(int rank, uint64_t round, Seconds waited) const {
  if (auto outer = watch_.outer_failure ? watch_.outer_failure() : std::nullopt) return outer;
  for (int other = 0; other < ranks_; ++other) {
    // Before its first barrier, a process cannot be told from one that has ended.
    const bool has_ended = watch_.has_ended && arrivals_[other].count > 0 && watch_.has_ended(other);
    if (arrivals_[other].count >= round) continue;
    if (has_ended) return ended_error(first_rank_ + other);
    if (waited >= timeout_)
      return Error(ErrorKind::Timeout, timeout_message(first_rank_ + rank, first_rank_ + other, timeout_));
  }
  return std::nullopt;
}

void Barrier::abort(ErrorKind kind, std::string_view reason) noexcept {
  if (state_->failing.exchange(true)) return;
  state_->kind = kind;
  reason.copy(state_->reason, sizeof(state_->reason) - 1);
  state_->total.add(kAborted);
}

void Barrier::throw_if_aborted() const {
  if (const std::optional<Error> found = failure()) throw Error(*found);
}

std::optional<Error> Barrier::failure() const {
  if (state_->total.value() < kAborted) return std::nullopt;
  return Error(state_->kind, state_->reason);
}

Error ended_error(int rank) {
  return {ErrorKind::State, str_cat("the process of rank ", rank, " has ended; see its output for the cause")};
}

Error closed_error(int rank) {
  return {rank == 0 ? ErrorKind::Closed : ErrorKind::State,
          str_cat("rank ", rank, " has closed its model or ended; every rank must make the same calls")};
}

std::string timeout_message(int rank, int missing, Seconds timeout) {
  return str_cat("rank ", rank, " waited ", timeout.count(), " s for rank ", missing,
                 "; every rank must make the same calls, and if that one is only slow, set a larger timeout");
}

}  // namespace shardwise
