#include "cpu/comm/relayed.hpp"

#include <utility>

#include "core/errors.hpp"

namespace shardwise::cpu {
namespace {

std::span<std::byte> part_of(std::span<std::byte> box, Extent extent) {
  if (extent.bytes == 0) return {};
  if (extent.offset + extent.bytes > box.size()) {
    fail(ErrorKind::State, "an exchange between hosts needs ", extent.offset + extent.bytes, " bytes, and only ",
         box.size(), " are reserved");
  }
  return box.subspan(extent.offset, extent.bytes);
}

}  // namespace

RelayedTransport::RelayedTransport(std::shared_ptr<ProcessGroup> processes, CpuBackend& backend)
    : processes_(std::move(processes)), backend_(backend), round_(ranks()), received_(ranks()) {}

void RelayedTransport::reserve(std::span<const size_t> outbox_bytes, size_t inbox_bytes) {
  outbox_ = inbox_ = {};
  counted_ = {};
  round_.memory = {};
  round_.memory = RelayMemory(outbox_bytes[rank()] + inbox_bytes);
  const std::span<std::byte> memory = round_.memory.bytes();
  counted_ = backend_.count(memory.data(), memory.size(), Use::Workspace);
  outbox_ = memory.first(outbox_bytes[rank()]);
  inbox_ = memory.last(inbox_bytes);
}

void RelayedTransport::exchange(int count, Pieces pieces) {
  size_t filled = 0;
  for (int index = 0; index < count; ++index) {
    for (int other = 0; other < ranks(); ++other) {
      round_.to[other] = part_of(outbox_, pieces(rank(), other, index));
      if (other == rank()) {
        received_[other][index] = round_.to[other].data();
        continue;
      }
      round_.from[other] = part_of(inbox_, {.offset = filled, .bytes = pieces(other, rank(), index).bytes});
      received_[other][index] = round_.from[other].data();
      filled += round_.from[other].size();
    }
    processes_->transfer(round_);
  }
}

}  // namespace shardwise::cpu
