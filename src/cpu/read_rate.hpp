#pragma once

namespace shardwise::cpu {

/// Bytes a second that `threads` threads can read from memory: the best of several passes.
double measure_read_rate(int threads);

}  // namespace shardwise::cpu
