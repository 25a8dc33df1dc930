#pragma once

#include <cuda.h>

#include "core/rows.hpp"

namespace shardwise::cuda {

/// Tells the copy engine how to cut 16-bit rows into panels of `panel_rows` x 64. What lies outside reads as zero.
CUtensorMap map_panels(Rows rows, int panel_rows);

}  // namespace shardwise::cuda
