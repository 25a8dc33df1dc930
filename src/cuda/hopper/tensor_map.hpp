#pragma once

#include <cuda.h>

#include "backend/ops.hpp"

namespace shardwise::cuda {

/// Tells the copy engine how to cut 16-bit rows into panels of `panel_rows` x 64. What lies outside reads as zero.
CUtensorMap map_panels(Rows rows, int panel_rows);

inline constexpr int kMappedBytes = 8;

/// The same for one block of some outputs of a quantised matrix. Its rows are rows of tiles, in units of kMappedBytes.
CUtensorMap map_tiles(const Matrix& matrix, int outputs);

}  // namespace shardwise::cuda
