#pragma once

#include <memory>

#include "model/block.hpp"

namespace shardwise {

std::unique_ptr<Block> make_block(const ShortConvSpec& spec, Declarations& out);

}  // namespace shardwise
