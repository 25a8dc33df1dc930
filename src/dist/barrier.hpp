#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string_view>

#include "core/counter.hpp"
#include "core/errors.hpp"

namespace shardwise {

inline constexpr const char* kAnotherRankFailed = "this rank stopped because another rank failed";

/// A barrier with a deadline. Once a wait has failed, every later one fails on every rank, with the same error.
class Barrier {
 public:
  /// For the threads of one process.
  Barrier(int ranks, Seconds timeout);

  /// For processes, which share `bytes_for(ranks)` of zeroed memory. A rank that `has_ended` is not waited for.
  Barrier(int ranks, Seconds timeout, std::byte* shared, std::function<bool(int rank)> has_ended);
  static size_t bytes_for(int ranks);

  /// Returns once every rank has arrived. Throws on a timeout, naming a missing rank, or after abort().
  void arrive_and_wait(int rank);

  /// Any thread may call this. A barrier at which everybody has arrived still succeeds.
  void abort(ErrorKind kind = ErrorKind::State, std::string_view reason = kAnotherRankFailed) noexcept;

  bool is_aborted() const { return state_->failing; }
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

  int ranks_;
  Seconds timeout_;
  std::function<bool(int)> has_ended_;
  std::unique_ptr<State> own_state_;
  std::unique_ptr<Arrivals[]> own_arrivals_;
  State* state_;
  Arrivals* arrivals_;
};

/// What the others get once `rank` has closed its model.
Error closed_error(int rank);

/// The message for `rank` having waited in vain for `missing`.
std::string timeout_message(int rank, int missing, Seconds timeout);

}  // namespace shardwise
