#include "cpu/comm/transport.hpp"

#include "core/errors.hpp"

namespace shardwise::cpu {

std::byte* Transport::outbox_for(size_t bytes) {
  const std::span<std::byte> reserved = outbox();
  if (bytes > reserved.size()) {
    fail(ErrorKind::State, "a rank cannot send ", bytes, " bytes, having reserved ", reserved.size());
  }
  return reserved.data();
}

}  // namespace shardwise::cpu
