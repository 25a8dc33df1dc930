#pragma once

#include "core/buffer.hpp"

namespace shardwise::cpu {

/// Maps zeroed memory, on huge pages where the system allows, and counts it in `ledger`.
Buffer map_memory(size_t bytes, Use use, MemoryLedger& ledger);

}  // namespace shardwise::cpu
