#include "cuda/hopper/tensor_map.hpp"

#include <dlfcn.h>

#include "core/errors.hpp"

namespace shardwise::cuda {

CUtensorMap map_panels(Rows rows, int panel_rows) {
  // Looked up, since linking to the driver would keep the package from loading where there is none.
  static const auto encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(
      dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuTensorMapEncodeTiled"));
  if (encode == nullptr) fail(ErrorKind::Device, "the NVIDIA driver lacks cuTensorMapEncodeTiled; update it");

  const cuuint64_t size[] = {static_cast<cuuint64_t>(rows.width), static_cast<cuuint64_t>(rows.count)};
  const cuuint64_t row_bytes = size_of(rows.dtype) * rows.stride;
  const cuuint32_t panel[] = {64, static_cast<cuuint32_t>(panel_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, rows.data, size, &row_bytes, panel, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::Device, "CUDA could not map a matrix of ", rows.count, " x ", rows.width, ": status ", status);
  }
  return map;
}

}  // namespace shardwise::cuda
