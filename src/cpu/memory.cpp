#include "cpu/memory.hpp"

#include <sys/mman.h>

#include "core/errors.hpp"
#include "core/host.hpp"

namespace shardwise::cpu {

Buffer map_memory(size_t bytes, Use use, MemoryLedger& ledger) {
  if (bytes == 0) return {};
  ledger.require_room(bytes);
  const bool fits = Host().has_room_for(bytes);
  void* data = fits ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
  if (data == MAP_FAILED) {
    fail(ErrorKind::OutOfMemory, "cannot allocate ", format_bytes(bytes),
         " of host memory; free some, use a 16-bit dtype, or send less at once");
  }
  madvise(data, bytes, MADV_HUGEPAGE);
  return ledger.track(data, bytes, use, [bytes](std::byte* pointer) { munmap(pointer, bytes); });
}

}  // namespace shardwise::cpu
