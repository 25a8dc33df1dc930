#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "core/function_ref.hpp"

namespace shardwise::cpu {

/// Some bytes of a rank's outbox.
struct Extent {
  size_t offset = 0;
  size_t bytes = 0;
};

/// Moves bytes between CPU ranks. In an exchange each rank fills its outbox, and then gets pieces of the others'.
/// All ranks make the same exchanges, and any may follow any other at once.
class Transport {
 public:
  /// Which bytes of `from`'s outbox are piece number `index` for `to`. Only pairs that include this rank are asked for.
  using Pieces = FunctionRef<Extent(int from, int to, int index)>;

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  virtual bool spans_hosts() const = 0;

  /// As those of Collective. `outbox_bytes` has every rank's size, and `inbox_bytes` is the most that this rank gets
  /// from the others in one exchange.
  virtual void reserve(std::span<const size_t> outbox_bytes, size_t inbox_bytes) = 0;
  virtual void connect() = 0;
  virtual void abort() noexcept = 0;

  /// The outbox of the next exchange.
  virtual std::span<std::byte> outbox() = 0;

  /// With `count` pieces for each pair, at most kMaxParts.
  virtual void exchange(int count, Pieces pieces) = 0;

  /// A piece that the last exchange brought, until the next. This rank's own lasts only until it writes to outbox().
  virtual std::byte* received(int from, int index) const = 0;

  std::string describe() const { return spans_hosts() ? "torch.distributed, across hosts" : "shared memory"; }

  /// The start of outbox(). Throws unless `bytes` were reserved.
  std::byte* outbox_for(size_t bytes);
};

}  // namespace shardwise::cpu
