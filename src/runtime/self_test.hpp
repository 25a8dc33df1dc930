#pragma once

#include "backend/backend.hpp"
#include "model/spec.hpp"

namespace shardwise {

/// Runs the kernels that this model will use on small problems, and throws unless they give the known answers.
/// The back end's scratch memory must be reserved anew afterwards.
void self_test(Backend& backend, DType dtype, const ModelSpec& spec, CacheFormat cache_format = CacheFormat::Dense);

}  // namespace shardwise
