#pragma once

#include <cstddef>
#include <span>

#include "backend/transport_info.hpp"

namespace shardwise {

/// Joins a rank to the ranks of the same number in the pipeline stages before and after its own.
///
/// A pipeline moves in ticks. In each, every stage runs at most one step, and then every rank of the model calls
/// shift(), even with nothing to pass on. Before the next tick, a rank has finished all of its steps but the latest.
class StageLink {
 public:
  StageLink() = default;
  StageLink(const StageLink&) = delete;
  StageLink& operator=(const StageLink&) = delete;
  virtual ~StageLink() = default;

  virtual TransportInfo transport() const = 0;

  /// As those of Collective, for messages of up to `bytes`, which is the same on every rank. No step may be in flight.
  virtual void reserve(size_t bytes) = 0;
  virtual void connect() = 0;

  /// Passes `sent` on to the next stage, and fills `received` with what the stage before sends in this tick. Both lie
  /// in the back end's memory, are a multiple of 16 bytes long, and do not overlap. It takes its place in the back
  /// end's queue, outside any step.
  virtual void shift(std::span<const std::byte> sent, std::span<std::byte> received) = 0;

  /// As those of Collective.
  virtual void check() const = 0;
  virtual void abort() noexcept = 0;
};

}  // namespace shardwise
