#include "cuda/hopper/tensor_map.hpp"

#include <dlfcn.h>

#include "core/errors.hpp"

namespace shardwise::cuda {

namespace {

struct Extent {
  int width;
  int rows;
};

/// `strides` are in bytes, from the second dimension on.
template <size_t kRank>
CUtensorMap encode_map(const void* data, CUtensorMapDataType type, const cuuint64_t (&size)[kRank],
                       const cuuint64_t (&strides)[kRank - 1], Extent box, CUtensorMapSwizzle swizzle) {
  // Looked up, since linking to the driver would keep the package from loading where there is none.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  if (encode == nullptr) fail(ErrorKind::Device, "the NVIDIA driver lacks cuTensorMapEncodeTiled; update it");

  const cuuint32_t box_size[] = {static_cast<cuuint32_t>(box.width), static_cast<cuuint32_t>(box.rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, type, kRank, const_cast<void*>(data), size, strides, box_size, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail(ErrorKind::Device, "CUDA could not map a matrix of ", size[1], " x ", size[0], ": status ", status);
  return map;
}

CUtensorMap map_boxes(const void* data, CUtensorMapDataType type, Extent whole, size_t row_bytes, Extent box,
                      CUtensorMapSwizzle swizzle) {
  return encode_map(data, type, {static_cast<cuuint64_t>(whole.width), static_cast<cuuint64_t>(whole.rows)},
                    {row_bytes}, box, swizzle);
}

}  // namespace

CUtensorMap map_panels(Rows rows, int panel_rows) {
  return map_boxes(rows.data, CU_TENSOR_MAP_DATA_TYPE_UINT16, {rows.width, rows.count},
                   size_of(rows.dtype) * rows.stride, {64, panel_rows}, CU_TENSOR_MAP_SWIZZLE_128B);
}

FloatingMap::FloatingMap(Rows like, int box_width)
    : origin(like.data), row_bytes(static_cast<int>(size_of(like.dtype) * like.stride)) {
  map = encode_map(origin,
                   like.dtype == DType::Float32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                   {static_cast<cuuint64_t>(like.width), kRows, kFineSteps, kFineSteps},
                   {static_cast<cuuint64_t>(row_bytes), 16, cuuint64_t{16} * kFineSteps}, {box_width, kRows},
                   size_of(like.dtype) * box_width == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap map_byte_panels(std::byte* data, int rows, int width, int panel_rows) {
  return map_boxes(data, CU_TENSOR_MAP_DATA_TYPE_UINT8, {width, rows}, width, {128, panel_rows},
                   CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap map_group_scales(const Matrix& matrix, int outputs, int groups) {
  const int width = kTileBlocks * matrix.scales.count;
  return map_boxes(matrix.scales.data, CU_TENSOR_MAP_DATA_TYPE_UINT32, {width, matrix.outputs / kTileBlocks},
                   sizeof(float) * width, {kTileBlocks * groups, outputs / kTileBlocks}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

CUtensorMap map_tiles(const Matrix& matrix, int outputs, int blocks) {
  const int tile = blocks_of(matrix.format).tile_bytes() / kMappedBytes;
  return map_boxes(matrix.data, CU_TENSOR_MAP_DATA_TYPE_UINT64, {tile * matrix.width(), matrix.outputs / kTileBlocks},
                   kTileBlocks * matrix.row_bytes(), {tile * blocks, outputs / kTileBlocks},
                   CU_TENSOR_MAP_SWIZZLE_NONE);
}

}  // namespace shardwise::cuda
