#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/counter.hpp"
#include "core/errors.hpp"

namespace shardwise {

/// Where the engine hands its messages for other hosts to a transport, which is a thread with a network library.
///
/// The relay owns every buffer, and the engine's waits have their own deadline. So a transport that is stuck can
/// neither hold the engine up nor write into memory that is gone.
class Relay {
 public:
  static constexpr int kEveryone = -1;
  static constexpr int kNobody = -2;

  struct Failure {
    ErrorKind kind;
    std::string reason;
    uint64_t rounds;  // These can still succeed, because whoever left had done its part in them.
  };

  Relay(int rank, int size, Seconds timeout) : rank_(rank), timeout_(timeout), incoming_(size) {}

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(incoming_.size()); }

  // For the engine.

  /// One round: sends `bytes` to a rank, and takes `expected[r]` bytes from each other rank r.
  void transfer(std::span<const std::byte> bytes, int to, std::span<const size_t> expected);

  /// What the last round brought.
  std::span<std::byte> incoming(int from) { return incoming_[from]; }

  /// This rank takes no further part. Any thread may call this.
  void leave(const Error& reason);

  std::optional<Failure> failure() const;

  // For the transport.

  /// Waits for a round to carry. False once this rank has left.
  bool next_round();
  std::span<std::byte> outgoing(int to);
  void awaits(int rank) { awaited_ = rank; }
  void deliver() { delivered_.add(1); }

  /// Any thread may call these. The first reason stays.
  void report(Failure failure);
  std::optional<Failure> wait_for_failure(Seconds patience) const;
  void wait_until_left() const;

 private:
  void throw_if_lost(uint64_t round) const;

  Counter posted_;
  Counter delivered_;
  int rank_;
  Seconds timeout_;
  uint64_t rounds_ = 0;
  int to_ = kNobody;
  std::vector<std::byte> outgoing_;
  std::vector<std::vector<std::byte>> incoming_;
  std::atomic<int> awaited_{0};
  std::atomic<bool> left_{false};

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::optional<Failure> failure_;
};

}  // namespace shardwise
