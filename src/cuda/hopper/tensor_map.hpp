#pragma once

#include <cuda.h>

#include "backend/ops.hpp"

namespace shardwise::cuda {

/// Tells the copy engine how to cut 16-bit rows into panels of `panel_rows` x 64. What lies outside reads as zero.
CUtensorMap map_panels(Rows rows, int panel_rows);

/// The same for dense rows of bytes, in panels of `panel_rows` x 128.
CUtensorMap map_byte_panels(std::byte* data, int rows, int width, int panel_rows);

/// Cuts boxes from rows that lie anywhere, such as those of pages. Two more dimensions spell their address, which wraps
/// round. A box's rows have 64 or 128 bytes, and are swizzled as a whole.
struct FloatingMap {
  static constexpr int kRows = 64;
  static constexpr int kFineSteps = 1 << 30;  // Of 16 bytes.

  CUtensorMap map;
  const std::byte* origin;
  int row_bytes;

  FloatingMap() = default;

  /// For rows of this type, width and stride. Their data must exist, since zeros are made by touching it.
  FloatingMap(Rows like, int box_width);
};

inline constexpr int kMappedBytes = 8;

/// The same for some blocks of some outputs of a quantised matrix. Its rows are rows of tiles, in units of
/// kMappedBytes.
CUtensorMap map_tiles(const Matrix& matrix, int outputs, int blocks);

/// The same for some groups of its group scales, in floats.
CUtensorMap map_group_scales(const Matrix& matrix, int outputs, int groups);

}  // namespace shardwise::cuda
