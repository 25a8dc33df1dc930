#pragma once

#include "backend/backend.hpp"

namespace shardwise {

/// Runs the kernels that a model of this type and head size will use on small problems, and throws unless they give
/// the known answers. The back end's scratch memory must be reserved anew afterwards.
void self_test(Backend& backend, DType dtype, WeightFormat quantization, int head_stride);

}  // namespace shardwise
