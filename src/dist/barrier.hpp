#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "core/counter.hpp"
#include "core/errors.hpp"

namespace shardwise {

inline constexpr const char* kAnotherRankFailed = "this rank stopped because another rank failed";

/// A barrier with a deadline. Once a wait has failed, every later one fails on every rank, with the same error.
class Barrier {
 public:
  /// What a long wait asks now and then.
  struct Watch {
    std::function<bool(int rank)> has_ended;              // Such a rank is not waited for.
    std::function<std::optional<Error>()> outer_failure;  // Of a larger group. It becomes the barrier's.
  };

  /// For the threads of one process. Errors number the ranks from `first_rank` on.
  Barrier(int ranks, Seconds timeout, int first_rank = 0);

  /// For processes, which share `bytes_for(ranks)` of zeroed memory.
  Barrier(int ranks, Seconds timeout, int first_rank, std::byte* shared, Watch watch);
  static size_t bytes_for(int ranks);

  /// Returns once every rank has arrived. Throws on a timeout, naming a missing rank, or after abort().
  void arrive_and_wait(int rank);

  /// Any thread may call this. A barrier at which everybody has arrived still succeeds.
  void abort(ErrorKind kind = ErrorKind::State, std::string_view reason = kAnotherRankFailed) noexcept;

  std::optional<Error> failure() const;
  Seconds timeout() const { return timeout_; }

 private:
  struct State {
    Counter total;
    alignas(64) std::atomic<bool> failing;
    ErrorKind kind;
    char reason[1022];
  };

  struct alignas(64) Arrivals {
    std::atomic<uint64_t> count;
  };

  void throw_if_aborted() const;
  bool have_all_arrived(uint64_t round) const;
  std::optional<Error> look_for_failure(int rank, uint64_t round, Seconds waited) const;

  int ranks_;
  Seconds timeout_;
  int first_rank_;
  Watch watch_;
  std::unique_ptr<State> own_state_;
  std::unique_ptr<Arrivals[]> own_arrivals_;
  State* state_;
  Arrivals* arrivals_;
};

/// What the others get once `rank` has closed its model.
Error closed_error(int rank);

/// What the others get once the process of `rank` is gone.
Error ended_error(int rank);

/// The message for `rank` having waited in vain for `missing`.
std::string timeout_message(int rank, int missing, Seconds timeout);

}  // namespace shardwise
