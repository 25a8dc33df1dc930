#pragma once

#include <memory>

#include "model/block.hpp"

namespace shardwise {

std::unique_ptr<Block> make_block(const CompressedAttentionSpec& spec, Declarations& out);

}  // namespace shardwise
