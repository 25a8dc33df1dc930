#pragma once

#include <memory>

#include "model/block.hpp"

namespace shardwise {

std::unique_ptr<Block> make_block(const NgramSpec& spec, Declarations& out);

}  // namespace shardwise
