#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/counter.hpp"
#include "core/errors.hpp"

namespace shardwise {

/// Memory that a relay can keep alive for as long as its transport may touch it.
class RelayMemory {
 public:
  RelayMemory() = default;
  explicit RelayMemory(size_t bytes);

  std::span<std::byte> bytes() const { return {data_.get(), size_}; }

 private:
  std::shared_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

/// What one rank sends to each rank of its group, and where it receives from each. Its own entries do not count.
struct Round {
  explicit Round(int ranks) : to(ranks), from(ranks) {}

  /// Empties all messages.
  void clear();

  RelayMemory memory;  // Every message lies in this.
  std::vector<std::span<std::byte>> to;
  std::vector<std::span<std::byte>> from;
};

/// Where the engine hands its messages for other hosts to a transport, which is a thread with a network library.
///
/// The relay keeps a round's memory until the round is delivered, and the engine's waits have their own deadline. So a
/// transport that is stuck can neither hold the engine up nor write into memory that is gone.
///
/// A round is among all ranks or within a pipeline stage, and stages differ in how many they have. So a round's number
/// counts those among all in its high bits, and the stage's since then in its low bits. All ranks can compare those.
class Relay {
 public:
  struct Failure {
    ErrorKind kind;
    std::string reason;
    uint64_t rounds;  // Those up to this number can still succeed, because whoever left had done its part in them.
  };

  Relay(int rank, int size, Seconds timeout) : rank_(rank), timeout_(timeout), posted_round_(size) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(posted_round_.to.size()); }
  Seconds timeout() const { return timeout_; }

  // For the engine.

  /// Carries out a round among the ranks from `first_rank` on, and waits for it.
  void transfer(const Round& round, int first_rank);

  /// The failure, unless whoever left had finished the next round among all, so that stages can still get there.
  std::optional<Failure> failure_of_stage() const;

  /// This rank takes no further part. Any thread may call this.
  void leave(const Error& reason);

  std::optional<Failure> failure() const;

  // For the transport.

  /// Waits for a round to carry. False once this rank has left.
  bool next_round();
  std::span<std::byte> outgoing(int to) const { return posted_round_.to[to]; }
  std::span<std::byte> incoming(int from) const { return posted_round_.from[from]; }
  void awaits(int rank) { awaited_ = rank; }
  void deliver();

  /// Any thread may call these. The first reason stays.
  void report(Failure failure);
  std::optional<Failure> wait_for_failure(Seconds patience) const;
  void wait_until_left() const;

 private:
  void wait_for_delivery();
  void throw_if_lost() const;

  Counter posted_;
  Counter delivered_;
  int rank_;
  Seconds timeout_;
  uint64_t posts_ = 0;
  uint64_t number_ = 0;  // Of the latest round.
  Round posted_round_;
  uint64_t posted_number_ = 0;
  std::atomic<uint64_t> finished_number_{0};
  std::atomic<int> awaited_{0};
  std::atomic<bool> left_{false};

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::optional<Failure> failure_;
};

}  // namespace shardwise
