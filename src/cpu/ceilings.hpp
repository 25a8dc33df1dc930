#pragma once

namespace shardwise::cpu {

/// Bytes a second that `threads` threads can read from memory: the best of several passes.
double measure_read_rate(int threads);

/// Float32 operations a second that they can do, with a multiply-add as two: the best of several passes.
double measure_arithmetic_rate(int threads);

}  // namespace shardwise::cpu
